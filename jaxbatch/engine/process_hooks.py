"""What engines do when their process forks or exits.

A child that is forked after JAX has started lacks JAX's threads, and would wait for good. At exit,
a thread that is still inside XLA would crash the process, so open engines are closed first.
"""

import atexit
import os
import sys
import weakref
from typing import Any

from jaxbatch.errors import EngineError

_forked = False
# In order, so that the processes of a cluster wait for each other in the same engine.
_OPEN: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def is_forked() -> bool:
    return _forked


def refuse_if_forked() -> None:
    if _forked:
        raise EngineError(
            "this process was forked after JAX had started, so it cannot run an engine: start it "
            "with multiprocessing's method 'spawn', and build the LLM there"
        )


def _note_fork() -> None:
    global _forked
    bridge = sys.modules.get("jax._src.xla_bridge")  # no public call tells without starting it
    _forked = bool(bridge and bridge._backends)


os.register_at_fork(after_in_child=_note_fork)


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
