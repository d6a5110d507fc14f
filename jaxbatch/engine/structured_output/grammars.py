"""The engine's end of the processes of `sandbox`: starts them, keeps them and asks them."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict, deque
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.engine.reply_form import ReplyForm
from jaxbatch.engine.structured_output import sandbox
from jaxbatch.engine.structured_output.sandbox import Query, Vocabulary
from jaxbatch.errors import Busy, InputError, RequestFailed

COMPILE_SECONDS = 5.0  # of processor time
_QUICK_SECONDS = 0.25  # a grammar that needs more is queued and restarted, so it delays no other
_SLOW_AT_ONCE, _MOST_WAITING = 2, 48  # the server has more threads than that for its requests
_MOST_CACHED = 64
_POLL_SECONDS = 0.05
_PROGRAM = f"from {sandbox.__name__} import main; main()"


class Grammar:
    """A compiled grammar in its process, which ends when nothing refers to this any more."""

    def __init__(self, connection: Connection, unenforced: list[str], slow: bool) -> None:
        self.unenforced, self.slow, self.alive = unenforced, slow, True
        self.ended = deque[int]()  # samples whose matchers can go
        self._connection = connection

    def ask(self, queries: list[Query]) -> None:
        ended = [self.ended.popleft() for _ in range(len(self.ended))]
        with suppress(OSError):  # `answer` will tell
            self._connection.send((ended, queries))

    def answer(self) -> bytes:
        """Reads the masks for the next query. If the process dies, that query is the cause."""
        try:
            masks = self._connection.recv()
        except (EOFError, OSError):
            self.alive = False
            masks = _too_complex(f"{sandbox.MASK_SECONDS:g} s a token")
        if isinstance(masks, str):
            raise _refusal(masks)
        return masks

    def has_died(self) -> bool:
        """Call it between queries: the socket is then readable only if the process has ended."""
        self.alive = self.alive and not self._connection.poll()
        return not self.alive


class Grammars:
    """Compiles and caches grammars. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, eos
        self._cache: OrderedDict[str, Grammar | str] = OrderedDict()  # by spec; refusals too
        self._in_use = weakref.WeakValueDictionary[str, Grammar]()
        self._cache_lock, self._parent_lock = threading.Lock(), threading.Lock()
        self._slow = threading.Semaphore(_SLOW_AT_ONCE)
        self._waiting = threading.Semaphore(_MOST_WAITING)
        self._parent: _Parent | None = None

    def get(
        self, spec: str, abandoned: threading.Event | None = None, urgent: bool = False
    ) -> Grammar:
        """`spec` is from `spec_of`. A caller who may be `abandoned` gets an error then, or if too
        many wait already. An `urgent` one skips the queue."""
        try:
            found = self._known(spec) or self._attempt(spec, _QUICK_SECONDS, abandoned)
            found = found or (self._slowly(spec) if urgent else self._queued(spec, abandoned))
        except (OSError, EOFError) as error:
            raise RequestFailed(f"cannot start a process for the grammar: {error!r}") from error
        with self._cache_lock:
            self._cache[spec] = found
            self._cache.move_to_end(spec)
            while len(self._cache) > _MOST_CACHED:
                self._cache.popitem(last=False)
            if isinstance(found, str):
                raise _refusal(found)
            self._in_use[spec] = found
        return found

    def close(self) -> None:
        with self._cache_lock:
            self._cache.clear()
        self._parent = None

    def _known(self, spec: str) -> Grammar | str | None:
        found = self._cache.get(spec) or self._in_use.get(spec)
        return None if isinstance(found, Grammar) and not found.alive else found

    def _queued(self, spec: str, abandoned: threading.Event | None) -> Grammar | str:
        """Queues for a slow compilation. Meanwhile another thread may compile the same grammar."""
        with ExitStack() as stack:
            if abandoned:
                if not self._waiting.acquire(blocking=False):
                    raise Busy("too many grammars wait to be compiled: try again later")
                stack.callback(self._waiting.release)
            while not (found := self._known(spec)):
                _stop_if(abandoned)
                if self._slow.acquire(timeout=_POLL_SECONDS):
                    stack.callback(self._slow.release)
                    found = self._known(spec) or self._slowly(spec, abandoned)
                    with self._cache_lock:  # before the next in the queue looks
                        self._cache[spec] = found
                    break
            return found

    def _slowly(self, spec: str, abandoned: threading.Event | None = None) -> Grammar | str:
        found = self._attempt(spec, COMPILE_SECONDS, abandoned)
        return found or _too_complex(f"{COMPILE_SECONDS:g} s to compile")

    def _attempt(
        self, spec: str, seconds: float, abandoned: threading.Event | None
    ) -> Grammar | str | None:
        """Compiles in a new process. Returns the grammar, a refusal, or None if that dies."""
        _stop_if(abandoned)
        connection = self._new_process()
        process_id = connection.recv()
        try:
            connection.send((spec, seconds))
            with ExitStack() as if_interrupted:
                if_interrupted.callback(os.kill, process_id, signal.SIGKILL)
                while not connection.poll(_POLL_SECONDS):
                    _stop_if(abandoned)
                if_interrupted.pop_all()
            answer = connection.recv()
        except (EOFError, ConnectionError):
            return None
        if isinstance(answer, str):
            return answer
        return Grammar(connection, answer, slow=seconds > _QUICK_SECONDS)

    def _new_process(self) -> Connection:
        with self._parent_lock:
            # Reading the vocabulary takes about a second, so not before it is needed.
            if (parent := self._parent) is None or parent.process.poll() is not None:
                parent = self._parent = _Parent(self._vocabulary())
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(parent.socket, [b"."], [theirs.fileno()])
            ours.setblocking(True)  # whatever default the caller's program has set
            return Connection(ours.detach())

    def _vocabulary(self) -> Vocabulary:
        tokenizer = self._tokenizer
        if not self._eos:
            raise _refusal("the model has no EOS token with which to end the output")
        try:
            text = tokenizer.as_json()
        except ValueError as error:
            raise _refusal(f"llguidance cannot read the tokenizer: {error}") from None
        ids = sorted(self._eos), sorted(tokenizer.special_ids)
        return Vocabulary(text, len(tokenizer.inner), self._vocab_size, *ids)


class _Parent:
    """The process from which the others are forked. It lives as long as this object."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.socket, theirs = socket.socketpair()
        path = os.pathsep.join(map(str, sys.path))
        with theirs:
            for end in (self.socket, theirs):
                end.setblocking(True)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the engine
            )
        weakref.finalize(self, _end, self.process, self.socket)
        with Connection(os.dup(self.socket.fileno())) as connection:
            connection.send(vocabulary)
            if problem := connection.recv():
                raise _refusal(problem)


def spec_of(structure: dict[str, Any], form: ReplyForm) -> str:
    """Everything that defines a grammar, as JSON text. It is also the key in the cache."""
    frame = ("reasoning", "think", "tags", "call_opening", "call_schema")
    return json.dumps({"structure": structure} | {name: getattr(form, name) for name in frame})


def _end(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    process.kill()  # in a forked copy of the engine's process, this and `wait` do nothing
    process.wait()


def _stop_if(abandoned: threading.Event | None) -> None:
    if abandoned and abandoned.is_set():
        raise RequestFailed("the request was abandoned")


def _too_complex(time: str) -> str:
    return (
        f"it is nested too deeply, or needs more than {sandbox.MAX_BYTES >> 20} MiB or {time}: "
        "simplify it"
    )


def _refusal(reason: str) -> InputError:
    return InputError(f"structured_outputs cannot be followed: {reason:.500}")
