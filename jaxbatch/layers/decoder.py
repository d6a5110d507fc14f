"""The layers that families share.

Modules are built empty: a weight holds only its shape until it is loaded. A weight's path in the
module is its name in a Hugging Face checkpoint. Activations are `[..., tokens, width]`.
A device may hold only a part of each `Axis`, so layers take such sizes from their arrays.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.errors import InputError
from jaxbatch.kernels.attention import AttentionSpec
from jaxbatch.kernels.matmul import project, project_by_output, swiglu, widen
from jaxbatch.layers.axes import Axis, Dimension, full_shape
from jaxbatch.layers.rope import Rotation
from jaxbatch.layers.state import Paged, Recurrent, State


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


class Context(NamedTuple):
    """What a layer is handed beside its input."""

    rotation: Rotation
    attend: Attend
    # Adds up a product over the devices that each hold a part of its inner axis.
    total: Callable[[jax.Array], jax.Array] = lambda whole: whole
    # Calls routed experts with (x, choices, shares), on whichever devices hold them.
    dispatch: Callable[..., jax.Array] = lambda experts, *routed: experts(*routed)
    state: State = State()


def weight(*dimensions: Dimension, **storage: Any) -> nnx.Param[Any]:
    """`storage` sets the optional fields of the weight's `Tensor`, such as `transposed`."""
    empty = jax.ShapeDtypeStruct(full_shape(dimensions), jnp.float32)
    return nnx.Param(empty, dimensions=dimensions, storage=tuple(storage.items()))


class Linear(nnx.Module):
    def __init__(self, inputs: Dimension, outputs: Dimension, bias: bool) -> None:
        self.weight = weight(inputs, outputs, transposed=True)
        self.weight_scale_inv: nnx.Param[Any] | None = nnx.data(None)  # see `fp8.py`
        self.bias = weight(outputs) if bias else None
        self.by_output = False  # `weight` is [outputs, inputs]; see `runner/platforms/cpu.py`

    def matrix(self, dtype: jnp.dtype) -> jax.Array:
        """[inputs, outputs], for other uses than `product`. `weight` may be FP8, and unscaled."""
        held = self.weight[...]
        return held.T if self.by_output else widen(held, self._scales(), dtype)

    def product(self, x: jax.Array) -> jax.Array:
        """In float32, without the bias or the sum over devices."""
        if self.by_output:
            return project_by_output(x, [self.weight[...]])[0]
        return project(x, self.weight[...], self._scales())

    def _scales(self) -> jax.Array | None:
        return None if self.weight_scale_inv is None else self.weight_scale_inv[...]

    def __call__(self, x: jax.Array, context: Context | None = None) -> jax.Array:
        """Pass `context` if the inputs are an `Axis`."""
        y = self.product(x)
        return self.finish(y if context is None else context.total(y), x.dtype)

    def finish(self, product: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return (product if self.bias is None else product + self.bias[...]).astype(dtype)


class SharedInput(nnx.Module):
    """A block whose first projections all take its input, so that one kernel can do them all."""

    sharing_input: ClassVar[tuple[str, ...]]
    merged: Any  # on a GPU, in their place; see `runner/platforms/gpu.py`

    def _project_input(self, x: jax.Array) -> list[jax.Array]:
        if hasattr(self, "merged"):
            return self.merged.each(x)
        linears = [getattr(self, name) for name in self.sharing_input]
        if not all(linear.by_output for linear in linears):
            return [linear(x) for linear in linears]
        products = project_by_output(x, [linear.weight[...] for linear in linears])
        return [linear.finish(y, x.dtype) for linear, y in zip(linears, products)]


class Table(nnx.Module):
    """A row for each token: the embedding, or the head."""

    def __init__(self, vocab_size: int, width: int) -> None:
        self.weight = weight(Axis("vocabulary", vocab_size), width)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = weight(width)
        self.epsilon = epsilon

    @jax.named_scope("norm")
    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (wide * self.weight[...]).astype(x.dtype)


class GatedMLP(SharedInput):
    sharing_input = ("gate_proj", "up_proj")

    def __init__(
        self, width: int, inner: int, bias: bool = False, limit: float | None = None
    ) -> None:
        axis, self.limit = Axis("inner", inner), limit
        self.gate_proj = Linear(width, axis, bias)
        self.up_proj = Linear(width, axis, bias)
        self.down_proj = Linear(axis, width, bias)

    def hidden(self, x: jax.Array) -> jax.Array:
        gate, up = self._project_input(x)
        return swiglu(gate, up, self.limit).astype(x.dtype)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return self.down_proj(self.hidden(x), context)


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


class SelfAttention(nnx.Module):
    """The part of a layer that looks at earlier tokens, and so declares what is kept of them."""

    def paged_state(self) -> dict[str, Paged]:
        return {}

    def slot_state(self) -> dict[str, Recurrent]:
        return {}

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        raise NotImplementedError


class Attention(SelfAttention, SharedInput):
    """Grouped-query attention with rotary positions."""

    sharing_input = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        config: Any,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
    ) -> None:
        width, dim = config.hidden_size, head_dim(config)
        heads = Axis("heads", config.num_attention_heads, dim)
        kv_heads = Axis("kv_heads", config.num_key_value_heads, dim)
        self.kv_heads, self.dim, self.window = kv_heads.count, dim, window
        self.heads = heads.count
        self.q_proj = Linear(width, heads, qkv_bias)
        self.k_proj = Linear(width, kv_heads, qkv_bias)
        self.v_proj = Linear(width, kv_heads, qkv_bias)
        self.o_proj = Linear(heads, width, out_bias)
        self.q_norm = RMSNorm(dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(dim, config.rms_norm_eps) if qk_norm else None

    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(self.heads, self.kv_heads, self.dim, self.window)

    def paged_state(self) -> dict[str, Paged]:
        return dict.fromkeys(("keys", "values"), Paged(Axis("kv_heads", self.kv_heads), self.dim))

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        queries, keys, values = (
            y.reshape(*x.shape[:-1], -1, self.dim) for y in self._project_input(x)
        )
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        rotate = context.rotation.apply
        out = context.attend(rotate(queries), rotate(keys), values, self.window)
        return self.o_proj(out.reshape(*x.shape[:-1], -1), context)


class DecoderLayer(nnx.Module):
    def __init__(
        self, config: Any, attention: SelfAttention, mlp: Callable[..., jax.Array]
    ) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def paged_state(self) -> dict[str, Paged]:
        """What the layer keeps for each token, by name."""
        return self.self_attn.paged_state()

    def slot_state(self) -> dict[str, Recurrent]:
        """What it keeps for each sequence."""
        return self.self_attn.slot_state()

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        with jax.named_scope("self_attn"):
            x += self.self_attn(self.input_layernorm(x), context)
        with jax.named_scope("mlp"):
            return x + self.mlp(self.post_attention_layernorm(x), context)
