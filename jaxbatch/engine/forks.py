"""A child that is forked after JAX has started lacks JAX's threads, and would wait for good."""

import os
import sys

from jaxbatch.errors import EngineError

_forked = False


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
