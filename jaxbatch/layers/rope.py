"""Rotary position embeddings, and the ways in which they are stretched."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.errors import InputError

_WITHOUT_EFFECT = (
    "finetuned",  # these two are left in a config by a trainer, or by a change of rope_type
    "original_max_position_embeddings",
    "mrope_interleaved",  # these two share the frequencies among three positions, equal for text
    "mrope_section",
)


class Rotation(NamedTuple):
    cos: jax.Array  # [..., tokens, 1, dim / 2]
    sin: jax.Array  # [..., tokens, 1, dim / 2]

    @jax.named_scope("rope")
    def apply(self, x: jax.Array, interleaved: bool = False) -> jax.Array:
        """Rotates the first entries of [..., tokens, heads, dim], as many as there are angles for.
        `interleaved`: neighbours are the pairs. Either way, the result has them in halves."""
        if not (half := self.cos.shape[-1]):
            return x
        a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
        if interleaved:
            a, b = jnp.unstack(x[..., : 2 * half].reshape(*a.shape, 2), axis=-1)
        rotated = [a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    max_positions: int
    long: "Rope | None" = None  # LongRoPE's other frequencies, for lengths past `max_positions`

    def __call__(self, positions: jax.Array) -> Rotation:  # [..., tokens]
        if not self.frequencies:  # on a mesh, an empty constant crashes JAX 0.11.2's compiler
            return Rotation(*jnp.zeros((2, *positions.shape, 1, 0), jnp.float32))
        frequencies = np.array(self.frequencies, np.float32)
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)

    def for_length(self, length: int) -> "Rope":
        return self.long if self.long and length > self.max_positions else self

    @classmethod
    def none(cls, config: Any) -> "Rope":
        """It rotates nothing."""
        return cls((), 1.0, config.max_position_embeddings)

    @classmethod
    def of(
        cls,
        config: Any,
        dim: int,
        layer_type: str | None = None,  # if the config has parameters for each
        *,
        partial: bool = False,  # whether the family reads `partial_rotary_factor`
        read_elsewhere: tuple[str, ...] = (),
    ) -> "Rope":
        given = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
        if not isinstance(given, dict) or "rope_type" not in given:
            raise InputError(f"rope_parameters must give a rope_type for {layer_type}")
        options = {k: v for k, v in given.items() if v is not None and k not in read_elsewhere}
        options.pop("type", None)  # the old spelling of rope_type, which transformers has copied
        kind, theta = options.pop("rope_type"), options.pop("rope_theta", None)
        if kind not in _SCALINGS:
            raise InputError(
                f"rope_type={kind!r} is not implemented; these are: {', '.join(_SCALINGS)}"
            )
        numbers = {k: v for k, v in options.items() if k.endswith(("factor", "embeddings"))}
        numbers = {k: v for k, v in numbers.items() if k not in ("short_factor", "long_factor")}
        for key, value in (numbers | {"rope_theta": theta}).items():
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"RoPE's {key}={value!r} must be a positive number")
        if (share := options.get("partial_rotary_factor", 1)) > 1:
            raise InputError(f"RoPE's partial_rotary_factor={share!r} must be at most 1")
        if partial and kind != "proportional":
            dim = int(dim * options.pop("partial_rotary_factor", 1))
        for key in ("partial_rotary_factor", "extrapolation_factor"):
            if options.get(key) == 1:
                del options[key]
        max_positions = config.max_position_embeddings
        if kind == "linear":
            max_positions = int(max_positions * max(options["factor"], 1))
        if kind in ("yarn", "longrope"):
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
        if kind == "longrope":
            short, long = (cls(tuple(f.tolist()), magnitude, max_positions) for f in frequencies)
            return replace(short, max_positions=original, long=long)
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


def _longrope(base: np.ndarray, theta: float, options: dict[str, Any]) -> tuple[np.ndarray, float]:
    """Two rows of frequencies: for short sequences, and for long ones."""
    factors = [options.pop(f"{length}_factor", None) for length in ("short", "long")]
    if not all(isinstance(own, list) and len(own) == len(base) for own in factors):
        raise InputError(f"LongRoPE needs {len(base)} numbers in short_factor and in long_factor")
    stretch, original = max(options.pop("factor"), 1), options["original_max_position_embeddings"]
    magnitude = options.pop("attention_factor", math.sqrt(1 + math.log(stretch, original)))
    return base / np.array(factors, np.float32), float(magnitude)


def _proportional(base: np.ndarray, _: float, options: dict[str, Any]) -> tuple[np.ndarray, float]:
    """Only the fastest pairs turn."""
    turning = np.arange(len(base)) < int(options.pop("partial_rotary_factor", 1) * len(base))
    return base * turning / options.pop("factor", 1), 1.0


_SCALINGS: dict[str, Scaling] = {
    "default": lambda base, theta, options: (base, 1.0),
    "linear": lambda base, theta, options: (base / options.pop("factor"), 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
