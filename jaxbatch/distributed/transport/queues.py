"""What a link's threads wait on. Closing either wakes all who wait."""

import threading
from collections import deque

WINDOW = 32 << 20  # bytes, decoded
MESSAGE_COST = 1024  # what a message takes of the window beside its bytes


class Closed(Exception):
    pass


class Queue[T]:
    """Once closed, it takes nothing more, and gives out what it still holds."""

    def __init__(self, capacity: float = float("inf")) -> None:
        self._capacity = capacity
        self._items: deque[T] = deque()
        self._unfinished = 0
        self._closed = False
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def idle(self) -> bool:
        """Whether `done` has been called for every item."""
        return not self._unfinished

    def put(self, item: T) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._items) < self._capacity)
            if self._closed:
                raise Closed
            self._items.append(item)
            self._unfinished += 1
            self._changed.notify_all()

    def get(self, timeout: float | None = None) -> T:
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._items, timeout):
                raise TimeoutError
            if not self._items:
                raise Closed
            self._changed.notify_all()
            return self._items.popleft()

    def peek(self) -> list[T]:
        with self._changed:
            return list(self._items)

    def done(self) -> None:
        with self._changed:
            self._unfinished -= 1

    def close(self, discard: bool = False) -> None:
        with self._changed:
            self._closed = True
            if discard:
                self._items.clear()
            self._changed.notify_all()


class Window:
    """Bounds the messages that have been sent one way and not yet taken by the application.

    Both ends keep one. With the sender held back by this and not by TCP, the receiver can always
    read on, and so hears heartbeats and the end of the link however slow its application is.
    """

    def __init__(self) -> None:
        self.taken = 0
        self._used = 0
        self._closed = False
        self._changed = threading.Condition()

    def use(self, raw_size: int, wait: bool) -> bool:
        """Counts a message, or returns False if the window is full. Any size fits until then."""
        with self._changed:
            while self._used - self.taken >= WINDOW:
                if self._closed:
                    raise Closed
                if not wait:
                    return False
                self._changed.wait()
            self._used += raw_size + MESSAGE_COST
            return True

    def take(self, raw_size: int) -> None:
        with self._changed:
            self.taken += raw_size + MESSAGE_COST

    def follow(self, taken: int) -> None:
        """Catch up with the receiver's window."""
        if taken > self.taken:
            with self._changed:
                self.taken = taken
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
