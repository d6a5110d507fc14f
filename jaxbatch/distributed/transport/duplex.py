"""An open link: messages both ways, moved by background threads.

    send -> encode -> write ~~~ read -> decode -> receive

Each of the four has a thread, and a fifth sends heartbeats. A small frame is written by the thread
that encoded it and decoded by the one that read it: the socket's buffers overlap those already.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from jaxbatch.distributed.transport.codec import LIMIT
from jaxbatch.distributed.transport.compression import FASTEST, Chooser, Compression, Meter
from jaxbatch.distributed.transport.frames import (
    HEADER_SIZE,
    Body,
    Header,
    Message,
    decode_body,
    encode_body,
)
from jaxbatch.distributed.transport.queues import WINDOW, Closed, Queue, Window
from jaxbatch.distributed.transport.wire import Wire
from jaxbatch.errors import LinkError

SILENCE = 10.0  # seconds
QUEUED = 64  # messages that `send` takes ahead of the wire
SMALL = 1 << 18  # bytes


class Link:
    """Made by `connect` and `Listener.accept`. Any thread may call any method."""

    def __init__(
        self, connection: socket.socket, peer: str, round_trip: float, silence: float
    ) -> None:
        self.peer = peer
        self.compression: Compression = "off"  # of what this end sends
        self.round_trip = round_trip  # seconds: the least seen, so without any queue
        self.rate: float | None = None  # bytes/s towards the peer, as the peer measures it
        self.raw_bytes = self.wire_bytes = 0
        self._silence = self._peer_silence = silence
        self._wire, self._meter = Wire(connection, silence), Meter()
        self._to_encode = Queue[Message | Callable[[], Message]](QUEUED)
        self._to_write = Queue[Body](1)
        self._to_decode = Queue[tuple[Header, memoryview]]()  # the window bounds these two
        self._received = Queue[tuple[Message, int]]()
        self._outward, self._inward = Window(), Window()
        self._told = Header(0, 0)  # the last one written
        self._writing = threading.Lock()
        self._beat_now, self._down = threading.Event(), threading.Event()
        self._lock = threading.RLock()  # guards the counters and the three below
        self._reason: str | None = None  # why the link has ended
        self._cause: BaseException | None = None  # None after our own `close`
        self._callbacks: list[Callable[[LinkError], object]] = []
        self._encoder = self._start(self._encode, self._to_write.close)
        self._start(self._write_large, lambda: self._wire.shutdown(socket.SHUT_WR))
        self._start(self._beat, lambda: None)
        self._start(self._read, self._release)
        self._start(self._decode_large, self._received.close)

    def send(self, message: Message | Callable[[], Message]) -> None:
        """Waits only while the queue is full. The message is read later, so do not change it.

        A callable is called in the link's thread. If it raises, or if the message cannot be
        encoded or is over the limit, the link fails.
        """
        try:
            self._to_encode.put(message)
        except Closed:
            raise self._error() from self._cause

    def receive(self, timeout: float | None = None) -> Message:
        try:
            message, raw_size = self._received.get(timeout)
        except Closed:
            raise self._error() from self._cause
        except TimeoutError:
            raise TimeoutError(f"no message from {self.peer} in {timeout} s") from None
        self._inward.take(raw_size)
        if self._inward.taken - self._told.taken >= WINDOW // 4:
            self._beat_now.set()
        return message

    def unread(self) -> list[Message]:
        """The messages that have arrived, but that `receive` has not returned yet."""
        return [message for message, _ in self._received.peek()]

    def on_failure(self, callback: Callable[[LinkError], object]) -> None:
        """Called once if the link ends other than by our own `close`; here, if it already has."""
        with self._lock:
            if self._reason is None:
                self._callbacks.append(callback)
                return
        if self._cause:
            callback(self._error())

    def close(self, timeout: float = 5.0) -> None:
        """Waits at most `timeout` for the peer to have read all that is queued."""
        with self._lock:
            self._reason = self._reason or "is closed"
        self._to_encode.close()
        self._received.close()
        if threading.current_thread() is self._encoder:  # which cannot wait for itself
            threading.Thread(target=self.close, args=(timeout,), daemon=True).start()
            return
        # The peer hangs up on reading our end. To do so first could reset what is on its way.
        self._down.wait(timeout)
        self._stop()

    def _error(self) -> LinkError:
        error = LinkError(f"the link to {self.peer} {self._reason}")
        error.__cause__ = self._cause
        return error

    def _start(self, work: Callable[[], None], then: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Closed:
                pass
            except BaseException as cause:
                self._fail(cause)
            then()

        thread = threading.Thread(target=run, name=f"jaxbatch-link{work.__name__}", daemon=True)
        thread.start()
        return thread

    def _fail(self, cause: BaseException) -> None:
        callbacks: list[Callable[[LinkError], object]] = []
        with self._lock:
            if self._reason is None:
                self._reason = f"has ended: {cause if isinstance(cause, OSError) else repr(cause)}"
                self._cause, callbacks = cause, self._callbacks
        self._stop()
        for callback in callbacks:  # each in a thread, where it may block or raise
            try:
                threading.Thread(target=callback, args=(self._error(),), daemon=True).start()
            except RuntimeError:  # Python is exiting, and starts no more
                callback(self._error())

    def _stop(self) -> None:
        """Ends the sending side. The receiving side ends once it has delivered what came."""
        self._to_encode.close(discard=True)
        self._to_write.close(discard=True)
        self._outward.close()
        self._wire.shutdown()
        self._down.set()
        self._beat_now.set()

    def _release(self) -> None:
        self._to_decode.close()
        with self._writing:
            self._wire.close()

    def _count(self, frame: Body | Header) -> None:
        with self._lock:
            self.raw_bytes += HEADER_SIZE + frame.raw_size
            self.wire_bytes += HEADER_SIZE + frame.size

    def _encode(self) -> None:
        chooser = Chooser()
        while True:
            item = self._to_encode.get()
            message = item() if callable(item) else item
            body = encode_body(message, chooser.compress(self.compression, self.rate), LIMIT)
            self._outward.use(body.raw_size, wait=True)
            self._count(body)
            if body.size <= SMALL and self._to_write.idle:
                self._write(body)
            else:
                self._to_write.put(body)
            del item, message, body  # an idle link holds no arrays

    def _write_large(self) -> None:
        while True:
            self._write(self._to_write.get())
            self._to_write.done()

    def _beat(self) -> None:
        while not self._down.is_set():
            with suppress(OSError):  # the reader notices a dead link
                self._write(Body())
            self._beat_now.wait(min(self._silence, self._peer_silence) / 10)
            self._beat_now.clear()

    def _write(self, body: Body) -> None:
        with self._writing:
            news = self._inward.taken, time.monotonic(), self._meter.lag, self._meter.rate or 0.0
            self._told = Header(body.size, body.raw_size, *news, self._silence)
            self._wire.write([self._told.pack(), *body.parts])

    def _read(self) -> None:
        while True:
            self._read_frame()
            rates = [min(rate or 0, FASTEST / 10) for rate in (self._told.rate, self._meter.rate)]
            if max(rates) > 1.25 * min(rates):
                self._beat_now.set()

    def _read_frame(self) -> None:
        data, arrived = self._wire.read(HEADER_SIZE)
        header = Header.parse(data, LIMIT)
        self._meter.began(header.clock, arrived)
        self._outward.follow(header.taken)
        self.rate = header.rate or None
        # The clocks' offset cancels in the sum of the two lags.
        self.round_trip = min(self.round_trip, max(self._meter.lag + header.lag, 1e-6))
        if 0 < header.silence < self._peer_silence:
            self._peer_silence = header.silence
            self._beat_now.set()
        if not header.size:
            return
        if not self._inward.use(header.raw_size, wait=False):
            raise LinkError("the peer sent more than its window")
        body, arrived = self._wire.read(header.size)
        self._meter.ended(HEADER_SIZE + header.size, header.clock, arrived)
        self._count(header)
        if header.raw_size <= SMALL and self._to_decode.idle:
            self._deliver(header, body)
        else:
            self._to_decode.put((header, body))

    def _decode_large(self) -> None:
        while True:
            self._deliver(*self._to_decode.get())
            self._to_decode.done()  # not after a bad frame, so that none overtakes it

    def _deliver(self, header: Header, body: memoryview) -> None:
        with suppress(Closed):  # after our `close`, read on until the peer hangs up
            self._received.put((decode_body(header, body), header.raw_size))
