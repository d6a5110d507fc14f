"""What every family is: an embedding, a list of layers, and a head."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxbatch.errors import InputError
from jaxbatch.kernels.matmul import einsum, project_on_rows
from jaxbatch.models.layers import Context, DecoderLayer, RMSNorm, Table, head_dim
from jaxbatch.models.rope import Rope


class Ends(nnx.Module):
    """All of a model but its layers."""

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        vocab_size, width = config.vocab_size, config.hidden_size
        self.dtype, self.vocab_size = dtype, vocab_size
        self.boundary = (width,)  # what passes between layers for each token
        self.rope = Rope.of(config, head_dim(config))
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
        """From tokens [...] to what passes between layers [..., width]."""
        return self.embed_tokens.weight[...][tokens].astype(self.dtype)

    def logits(self, x: jax.Array) -> jax.Array:
        """From the last layer's output [..., width] to float32 logits [..., vocabulary]."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return project_on_rows(self.norm(x), head.weight[...])


class CausalLM(nnx.Module):
    """A family subclasses this and says how to build a layer."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    extra_keys: ClassVar[frozenset[str]] = frozenset()  # that transformers' config class lacks

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise InputError(f"hidden_act={config.hidden_act!r} is not implemented, only 'silu'")
        self.ends = Ends(config, dtype)
        self.layers = nnx.List([self.layer(config, i) for i in range(config.num_hidden_layers)])

    def layer(self, config: Any, index: int) -> DecoderLayer:
        raise NotImplementedError

    def weight_counts(self) -> tuple[list[int], int]:
        """The weights that a token is multiplied with: in each layer, and in the head."""
        layers = [sum(math.prod(w.shape) for w in jax.tree.leaves(layer)) for layer in self.layers]
        return layers, math.prod(self.ends.embed_tokens.weight.get_value().shape)

    @staticmethod
    def tensor_name(path: tuple[str | int, ...]) -> str:
        """A weight's name in a Hugging Face checkpoint."""
        name = ".".join(map(str, path)).removeprefix("ends.")
        return name if name.startswith("lm_head") else f"model.{name}"

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits [..., tokens, vocabulary] with no cache. Differentiable; pad on the right."""
        x = self.ends.embed(tokens)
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
