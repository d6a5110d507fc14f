"""What every family is: an embedding, a list of layers, and a head."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.errors import InputError
from jaxbatch.kernels.matmul import einsum, project_on_rows
from jaxbatch.layers.decoder import Context, DecoderLayer, RMSNorm, Table, head_dim
from jaxbatch.layers.moe import sparse_mlps
from jaxbatch.layers.mtp import Predictor
from jaxbatch.layers.rope import Rope


class Ends(nnx.Module):
    """All of a model but its layers."""

    def __init__(self, config: Any, dtype: jnp.dtype, rope: Rope) -> None:
        vocab_size, width = config.vocab_size, config.hidden_size
        self.dtype, self.vocab_size = dtype, vocab_size
        self.boundary: tuple[int, ...] = (width,)  # what passes between layers for each token
        self.rope = rope
        self.embed_tokens = Table(vocab_size, width)
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Table(vocab_size, width)

    def part(self, embeds: bool, samples: bool) -> "Ends":
        """A copy without the weights that a host has no use for."""
        part: Any = nnx.clone(self)
        if not embeds and not (samples and self.lm_head is None):
            del part.embed_tokens
        if not samples:
            del part.norm, part.lm_head
        return part

    def embed(self, tokens: jax.Array) -> jax.Array:
        """From tokens [...] to [..., width]."""
        return self.embed_tokens.weight[...][tokens].astype(self.dtype)

    def enter(self, embedded: jax.Array) -> jax.Array:
        """From [..., width] to the first layer's input [..., *boundary]."""
        return embedded

    def leave(self, x: jax.Array) -> jax.Array:
        """From the last layer's output [..., *boundary] to normalised [..., width]."""
        return self.norm(x)

    def head(self, hidden: jax.Array) -> jax.Array:
        """From normalised [..., width] to float32 logits [..., vocabulary]."""
        table = self.embed_tokens if self.lm_head is None else self.lm_head
        return project_on_rows(hidden, table.weight[...])

    def logits(self, x: jax.Array) -> jax.Array:
        return self.head(self.leave(x))


class CausalLM(nnx.Module):
    """A family subclasses this and says how to build a layer."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    config_class: ClassVar[Any] = None  # if transformers does not know the `model_type`
    text_model_type: ClassVar[str | None] = None  # if config.json nests the model in `text_config`
    sizes: ClassVar[tuple[str, ...]] = ("head_dim",)  # further keys that must be positive
    extra_keys: ClassVar[frozenset[str]] = frozenset()  # that transformers' config class lacks

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise InputError(f"hidden_act={config.hidden_act!r} is not implemented, only 'silu'")
        self.ends = self.make_ends(config, dtype)
        self.layers = nnx.List([self.layer(config, i) for i in range(config.num_hidden_layers)])
        self.predictor: Predictor | None = nnx.data(None)

    def make_ends(self, config: Any, dtype: jnp.dtype) -> Ends:
        return Ends(config, dtype, Rope.of(config, head_dim(config)))

    def layer(self, config: Any, index: int) -> DecoderLayer:
        raise NotImplementedError

    def weight_counts(self) -> tuple[list[int], int]:
        """In each layer, and in the head."""
        layers = [sum(math.prod(w.shape) for w in jax.tree.leaves(layer)) for layer in self.layers]
        return layers, math.prod(self.ends.embed_tokens.weight.get_value().shape)

    def has_slots(self) -> bool:
        """Whether any layer keeps recurrent state."""
        return any(layer.slot_state() for layer in self.layers)

    def active_weights(self) -> float:
        """Those that a token is multiplied with."""
        layers, head = self.weight_counts()
        idle = sum(
            math.prod(weight.shape) * (1 - mlp.gate.active / mlp.experts.sizes[0])
            for mlp in sparse_mlps(self.layers)
            for weight in jax.tree.leaves(mlp.experts)
        )
        return sum(layers) + head - idle

    def tensor_name(self, path: tuple[str | int, ...]) -> str:
        """A weight's name in a Hugging Face checkpoint."""
        name = ".".join(map(str, path)).removeprefix("ends.")
        return name if name.startswith("lm_head") else f"model.{name}"

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor, though the model has no place for it."""
        return name.endswith("rotary_emb.inv_freq")

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits [..., tokens, vocabulary] with no cache. Differentiable; pad on the right."""
        x = self.ends.enter(self.ends.embed(tokens))
        context = Context(self.ends.rope(jnp.arange(tokens.shape[-1])), plain_attention)
        for layer in self.layers:
            x = layer(x, context)
        return self.ends.logits(x)


def plain_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
) -> jax.Array:
    """The `Attend` of whole sequences."""
    *batch, length, _, dim = queries.shape
    grouped = queries.reshape(*batch, length, keys.shape[-2], -1, dim)
    scores = einsum("...qhgd,...khd->...hgqk", grouped, keys) * dim**-0.5
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    visible = (distance >= 0) & (distance < (window or length))
    weights = jax.nn.softmax(scores, where=visible).astype(values.dtype)
    out = einsum("...hgqk,...khd->...qhgd", weights, values)
    return out.reshape(queries.shape).astype(queries.dtype)
