"""Closes engines when Python exits: a thread that is still inside XLA would crash the process."""

import atexit
import sys
import weakref
from typing import Any

from jaxbatch.engine.forks import is_forked

# In order, so that the processes of a cluster wait for each other in the same engine.
_OPEN: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def close_at_exit(loop: Any) -> None:
    _OPEN[loop] = None
    atexit.unregister(_close_all)
    atexit.register(_close_all)  # the last one runs first: before JAX leaves its cluster


def _close_all() -> None:
    for loop in [] if is_forked() else list(_OPEN):
        if uncaught := getattr(sys, "last_exc", None):
            loop.abandon(uncaught)
        try:
            loop.close()
        except KeyboardInterrupt as interrupt:  # while it waited for the other processes
            loop.abandon(interrupt)
            loop.close()
