"""Models without the engine: a module for a trainer, and families from outside the package."""

import os
from typing import TYPE_CHECKING, Any

from jaxbatch.config import EngineConfig
from jaxbatch.errors import InputError

if TYPE_CHECKING:
    from jaxbatch.models.causal_lm import CausalLM


def load_model(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    revision: str | None = None,
    hf_overrides: dict[str, Any] | None = None,
) -> "CausalLM":
    """The Flax NNX module that the engine runs, on the default device.

    Calling it on tokens [..., length] gives float32 logits [..., length, vocabulary], with no
    cache, differentiably. `LLM.update_weights` takes it back.
    """
    options: dict[str, Any] = {"model": model, "revision": revision, "hf_overrides": hf_overrides}
    config = EngineConfig(**options | {"dtype": dtype})
    if config.dtype == "auto":
        raise InputError(f"dtype={dtype!r} must be 'float32' or 'bfloat16'")
    import jax.numpy as jnp

    from jaxbatch.loader.source import ModelSource

    return ModelSource.of(config).load(jnp.dtype(config.dtype))


def register_model[F: type["CausalLM"]](family: F) -> F:
    """Have this process load checkpoints of `family.model_type` with it. Usable as a decorator."""
    from jaxbatch.models.families import register

    register(family)
    return family
