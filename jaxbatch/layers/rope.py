"""Rotary position embeddings, and the ways in which they are stretched."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.errors import InputError

# Left in a config by a trainer, or by a change of rope_type.
_WITHOUT_EFFECT = ("finetuned", "original_max_position_embeddings")


class Rotation(NamedTuple):
    cos: jax.Array  # [..., tokens, 1, dim / 2]
    sin: jax.Array  # [..., tokens, 1, dim / 2]

    @jax.named_scope("rope")
    def apply(self, x: jax.Array) -> jax.Array:  # [..., tokens, heads, dim]
        a, b = jnp.split(x, 2, axis=-1)
        rotated = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    max_positions: int

    def __call__(self, positions: jax.Array) -> Rotation:  # [..., tokens]
        frequencies = np.array(self.frequencies, np.float32)
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)

    @classmethod
    def of(cls, config: Any, dim: int) -> "Rope":
        options = {k: v for k, v in config.rope_parameters.items() if v is not None}
        options.pop("type", None)  # the old spelling of rope_type, which transformers has copied
        kind, theta = options.pop("rope_type"), options.pop("rope_theta", None)
        if kind not in _SCALINGS:
            raise InputError(
                f"rope_type={kind!r} is not implemented; these are: {', '.join(_SCALINGS)}"
            )
        numbers = {k: v for k, v in options.items() if k.endswith(("factor", "embeddings"))}
        for key, value in (numbers | {"rope_theta": theta}).items():
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"RoPE's {key}={value!r} must be a positive number")
        for key in ("partial_rotary_factor", "extrapolation_factor"):
            if options.get(key) == 1:
                del options[key]
        max_positions = config.max_position_embeddings
        if kind == "linear":
            max_positions = int(max_positions * max(options["factor"], 1))
        if kind == "yarn":
            original = options["original_max_position_embeddings"]
            factor = options.setdefault("factor", max_positions / original)
            max_positions = max(max_positions, int(factor * original))

        # In float32, as models are trained: at long range, the rounding shows.
        exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        base = 1 / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, magnitude = _SCALINGS[kind](base, theta, options)
        options = {key: value for key, value in options.items() if key not in _WITHOUT_EFFECT}
        if options:
            raise InputError(
                f"with rope_type={kind!r}, {options} is not implemented; "
                "to run without it, give rope_parameters in hf_overrides"
            )
        return cls(tuple(frequencies.tolist()), float(magnitude), max_positions)


# Each takes the options that it implements out of the dict, and returns frequencies and magnitude.
Scaling = Callable[[np.ndarray, float, dict[str, Any]], tuple[np.ndarray, float]]


def _llama3(base: np.ndarray, theta: float, options: dict[str, Any]) -> tuple[np.ndarray, float]:
    low, high = options.pop("low_freq_factor"), options.pop("high_freq_factor")
    turns = base * options.pop("original_max_position_embeddings") / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return kept * base + (1 - kept) * base / options.pop("factor"), 1.0


def _yarn(base: np.ndarray, theta: float, options: dict[str, Any]) -> tuple[np.ndarray, float]:
    factor, original = options.pop("factor"), options.pop("original_max_position_embeddings")

    def index_with(turns: float) -> float:
        return len(base) * math.log(original / (2 * math.pi * turns), theta)

    def magnitude_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    fast, slow = index_with(options.pop("beta_fast", 32)), index_with(options.pop("beta_slow", 1))
    if options.pop("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(base) - 1)
    stretched = np.clip((np.arange(len(base)) - fast) / (slow - fast or 0.001), 0, 1)

    some, every = options.pop("mscale", 0), options.pop("mscale_all_dim", 0)
    default = magnitude_for(some) / magnitude_for(every) if some and every else magnitude_for(1)
    frequencies = (1 - stretched) * base + stretched * base / factor
    return frequencies, options.pop("attention_factor", default) * options.pop("attn_factor", 1)


_SCALINGS: dict[str, Scaling] = {
    "default": lambda base, theta, options: (base, 1.0),
    "linear": lambda base, theta, options: (base / options.pop("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
