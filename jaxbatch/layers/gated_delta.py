"""Gated DeltaNet: the delta rule with one decay for each head, as in Qwen3-Next and Qwen3.5."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbatch.errors import InputError
from jaxbatch.kernels.reference import kda
from jaxbatch.layers.axes import Axis, Sections, weight
from jaxbatch.layers.backend import SelfAttention
from jaxbatch.layers.context import Context
from jaxbatch.layers.delta_attention import Convolution, DeltaRule, ShortConvolution, unit_length
from jaxbatch.layers.linear import Linear, SharedInput
from jaxbatch.layers.norm import RMSNorm


class GatedDeltaNet(SelfAttention, SharedInput):
    """A key head serves several value heads, and devices divide the key heads. So arrays here are
    *by key head*: [..., tokens, key heads, all that belongs to one]."""

    sharing_input: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def __init__(self, config: Any) -> None:
        self.key_heads, self.value_heads = (
            config.linear_num_key_heads,
            config.linear_num_value_heads,
        )
        if self.value_heads % self.key_heads:
            raise InputError(
                f"config.json's linear_num_value_heads={self.value_heads} is not a multiple of "
                f"linear_num_key_heads={self.key_heads}"
            )
        self.key_dim, self.value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        self.group, self.taps = self.value_heads // self.key_heads, config.linear_conv_kernel_dim
        keys, values = self._axis(self.key_dim), self._axis(self.group * self.value_dim)
        self.channels = Sections((keys, keys, values))
        self._declare_inputs(config.hidden_size)
        self.conv1d = Convolution(self.channels, self.taps)
        self.dt_bias = weight(self._axis(self.group), fixed_type="float32")
        self.A_log = weight(self._axis(self.group), fixed_type="float32")
        self.norm = RMSNorm(self.value_dim, config.rms_norm_eps)
        self.out_proj = Linear(values, config.hidden_size, False)

    def backends(self) -> tuple[ShortConvolution, DeltaRule]:
        width = sum(axis.unit for axis in self.channels.parts)
        convolution = ShortConvolution("convolved", (self._axis(1), width), self.taps)
        dim = max(self.key_dim, self.value_dim)
        return convolution, DeltaRule(self._axis(self.group), dim, compact=True)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        convolution, delta_rule = self.backends()
        projected, gates, rates, steps = self._inputs(x)
        taps = self._by_key_head(self.conv1d.weight[...][:, 0])
        mixed = context.attend(convolution, projected, taps)
        queries, keys, values = jnp.split(mixed, [self.key_dim, 2 * self.key_dim], -1)

        def by_value_head(own: jax.Array, dim: int) -> jax.Array:
            return own.reshape(*x.shape[:-1], -1, dim).astype(jnp.float32)

        def square(own: jax.Array) -> jax.Array:  # the rule's matrices are
            return jnp.pad(own, [(0, 0)] * x.ndim + [(0, delta_rule.dim - own.shape[-1])])

        queries, keys = (square(unit_length(own)) for own in (queries, keys))
        steps = jax.nn.softplus(by_value_head(steps, 1) + self.dt_bias[...][:, None])
        update = kda.Update(
            keys,
            square(by_value_head(values, self.value_dim)),
            -jnp.exp(self.A_log[...])[:, None] * steps,
            jax.nn.sigmoid(by_value_head(rates, 1)),
        )
        out = context.attend(delta_rule, queries * self.key_dim**-0.5, update)
        gated = self.norm(out[..., : self.value_dim]) * jax.nn.silu(
            by_value_head(gates, self.value_dim)
        )
        return self.out_proj(gated.reshape(*x.shape[:-1], -1).astype(x.dtype), context)

    def _declare_inputs(self, width: int) -> None:
        self.in_proj_qkv = Linear(width, self.channels, False)
        self.in_proj_z = Linear(width, self._axis(self.group * self.value_dim), False)
        self.in_proj_b = Linear(width, self._axis(self.group), False)
        self.in_proj_a = Linear(width, self._axis(self.group), False)

    def _inputs(self, x: jax.Array) -> list[jax.Array]:
        """The convolution's input by key head; and the output's gates, the rates and the decays'
        steps, in the order of the value heads."""
        channels, *others = self._project_input(x)
        return [self._by_key_head(channels), *others]

    def _axis(self, unit: int) -> Axis:
        return Axis("heads", self.key_heads, unit)

    def _by_key_head(self, channels: jax.Array) -> jax.Array:
        pairs = zip(self.channels.split(channels), self.channels.parts)
        return jnp.concatenate([y.reshape(*y.shape[:-1], -1, axis.unit) for y, axis in pairs], -1)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose two projections are by key head already."""

    sharing_input = ("in_proj_qkvz", "in_proj_ba")

    def _declare_inputs(self, width: int) -> None:
        self.each = 2 * self.key_dim + 2 * self.group * self.value_dim
        self.in_proj_qkvz = Linear(width, self._axis(self.each), False)
        self.in_proj_ba = Linear(width, self._axis(2 * self.group), False)

    def _inputs(self, x: jax.Array) -> list[jax.Array]:
        qkvz, ba = self._project_input(x)
        qkvz, ba = (
            qkvz.reshape(*x.shape[:-1], -1, self.each),
            ba.reshape(*x.shape[:-1], -1, 2, self.group),
        )
        first_gate = self.each - self.group * self.value_dim
        return [*jnp.split(qkvz, [first_gate], -1), *jnp.unstack(ba, axis=-2)]
