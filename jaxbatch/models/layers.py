"""The layers that families share.

Modules are built empty: a weight holds only its shape until it is loaded. A weight's path in the
module is its name in a Hugging Face checkpoint. Activations are `[..., tokens, width]`.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.errors import InputError
from jaxbatch.kernels.matmul import project
from jaxbatch.models.rope import Rotation


class Attend(Protocol):
    """Causal attention, handed to a layer by whoever runs it: over pages, or plain."""

    def __call__(
        self,
        queries: jax.Array,  # [..., tokens, heads, dim]
        keys: jax.Array,  # [..., tokens, kv_heads, dim]
        values: jax.Array,  # [..., tokens, kv_heads, dim]
        window: int | None,
    ) -> jax.Array:  # [..., tokens, heads, dim]
        ...


def weight(*shape: int, transposed: bool = False) -> nnx.Param[Any]:
    """`transposed`: the checkpoint holds the matrix the other way round."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), transposed=transposed)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        self.weight = weight(inputs, outputs, transposed=True)
        self.bias = weight(outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight[...])
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Table(nnx.Module):
    """A row for each token: the embedding, or the head."""

    def __init__(self, vocab_size: int, width: int) -> None:
        self.weight = weight(vocab_size, width)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = weight(width)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (wide * self.weight[...]).astype(x.dtype)


class GatedMLP(nnx.Module):
    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = jax.nn.silu(self.gate_proj(x).astype(jnp.float32))
        return self.down_proj((gate * self.up_proj(x)).astype(x.dtype))


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_window(config: Any, index: int) -> int | None:
    """The window that `layer_types` gives a layer."""
    kind = config.layer_types[index]
    if kind == "full_attention":
        return None
    if kind == "sliding_attention" and config.sliding_window:
        return config.sliding_window
    raise InputError(
        f"layer_types[{index}]={kind!r} with sliding_window={config.sliding_window} "
        "is not implemented"
    )


class Attention(nnx.Module):
    """Grouped-query attention with rotary positions."""

    def __init__(
        self,
        config: Any,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
    ) -> None:
        width, dim = config.hidden_size, head_dim(config)
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.dim, self.window = dim, window
        self.q_proj = Linear(width, self.heads * dim, qkv_bias)
        self.k_proj = Linear(width, self.kv_heads * dim, qkv_bias)
        self.v_proj = Linear(width, self.kv_heads * dim, qkv_bias)
        self.o_proj = Linear(self.heads * dim, width, out_bias)
        self.q_norm = RMSNorm(dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(dim, config.rms_norm_eps) if qk_norm else None

    def __call__(self, x: jax.Array, rotation: Rotation, attend: Attend) -> jax.Array:
        queries, keys, values = (
            linear(x).reshape(*x.shape[:-1], -1, self.dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        out = attend(rotation.apply(queries), rotation.apply(keys), values, self.window)
        return self.o_proj(out.reshape(*x.shape[:-1], -1))


class DecoderLayer(nnx.Module):
    def __init__(self, config: Any, attention: Attention, mlp: GatedMLP) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def paged_state(self) -> dict[str, tuple[int, int]]:
        """What the layer keeps for each token: (heads, dim) by name."""
        shape = (self.self_attn.kv_heads, self.self_attn.dim)
        return {"keys": shape, "values": shape}

    def __call__(self, x: jax.Array, rotation: Rotation, attend: Attend) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x), rotation, attend)
        return x + self.mlp(self.post_attention_layernorm(x))
