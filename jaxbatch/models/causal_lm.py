"""What every family is: an embedding, a list of layers, and a head."""

import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxbatch.errors import InputError
from jaxbatch.layers.attention import head_dim
from jaxbatch.layers.decoder import DecoderLayer, Predictor
from jaxbatch.layers.embedding import EmbeddingAndHead
from jaxbatch.layers.moe import sparse_mlps
from jaxbatch.layers.rope import Rope
from jaxbatch.models import whole_sequences
from jaxbatch.models.batch import Batch, checked


class CausalLM(nnx.Module):
    """A family subclasses this and says how to build a layer."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    config_class: ClassVar[Any] = None  # if transformers does not know the `model_type`
    text_model_type: ClassVar[str | None] = None  # if config.json nests the model in `text_config`
    sizes: ClassVar[tuple[str, ...]] = ("head_dim",)  # further keys that must be positive
    extra_keys: ClassVar[frozenset[str]] = frozenset()  # that transformers' config class lacks
    fixed: ClassVar[dict[str, Any]] = {}  # keys of which only this value is implemented
    layer_kinds: ClassVar[dict[str, set[str]]] = {}  # keys that list the layers, and their values
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    config_type: ClassVar[str | None] = None  # the `model_type` whose config class it borrows
    partial_rope: ClassVar[bool] = False  # whether it reads `partial_rotary_factor`
    rope_by_layer_type: ClassVar[bool] = False  # whether `rope_parameters` has a mapping for each
    # How checkpoints hold experts: a tensor for each, or all in `gate_up_proj` and `down_proj`.
    # "interleaved" is those as [experts, inputs, outputs], with gate and up in alternate columns.
    stored_experts: ClassVar[Literal["apart", "fused", "interleaved"]] = "apart"
    _origin: Any = None  # set by `load_model`, for `save_model`

    def __init__(self, config: Any, dtype: jnp.dtype) -> None:
        key = "hidden_act" if hasattr(config, "hidden_act") else "hidden_activation"
        if (found := getattr(config, key)) not in self.activations:
            raise InputError(f"{key}={found!r} is not implemented, only {self.activations[0]!r}")
        for key, value in self.fixed.items():
            if (found := getattr(config, key, None)) not in (None, value):
                raise InputError(f"{key}={found!r} is not implemented, only {value!r}")
        for key, kinds in self.layer_kinds.items():
            if len(found := getattr(config, key)) != config.num_hidden_layers or set(found) - kinds:
                raise InputError(
                    f"{key}={found} is not implemented: each of the {config.num_hidden_layers} "
                    f"layers must be {' or '.join(sorted(kinds))}"
                )
        self.ends = self.make_ends(config, dtype)
        self.layers = nnx.List([self.layer(config, i) for i in range(config.num_hidden_layers)])
        self.predictor: Predictor | None = nnx.data(None)

    def make_ends(self, config: Any, dtype: jnp.dtype) -> EmbeddingAndHead:
        rope = Rope.of(config, head_dim(config), partial=self.partial_rope)
        return EmbeddingAndHead(config, dtype, rope)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        raise NotImplementedError

    def weight_counts(self) -> tuple[list[int], int]:
        """The number of weights in each layer, and in the LM head."""
        layers = [sum(math.prod(w.shape) for w in jax.tree.leaves(layer)) for layer in self.layers]
        return layers, math.prod(self.ends.embed_tokens.weight.get_value().shape)

    def has_slots(self) -> bool:
        """Whether any layer keeps recurrent state."""
        return any(layer.slot_state() for layer in self.layers)

    def active_weights(self) -> float:
        """The number of weights that a token is multiplied with."""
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

    def module_name(self, layer: str) -> str:
        """From a linear layer's name in a checkpoint to its name in transformers and PEFT."""
        return layer

    def ignores(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor, though the model has no place for it."""
        return name.endswith("rotary_emb.inv_freq")

    def __call__(
        self,
        tokens: ArrayLike,  # [..., length]
        *,
        positions: ArrayLike | None = None,  # [..., length] By default each sequence counts from 0.
        segment_ids: ArrayLike | None = None,  # [..., length] a run of equal ids is one sequence
        routed_experts: ArrayLike | None = None,  # [..., length, layers with experts, top_k]
        remat: bool = True,  # the backward pass computes each layer again
    ) -> jax.Array:
        """Float32 logits [..., length, vocabulary] with no cache. It is differentiable.

        Pad on the right, or give the padding a segment id of its own. `routed_experts` replaces
        the routers' choices, but for tokens at which it is negative.
        """
        batch = checked(self, Batch(tokens, positions, segment_ids, routed_experts))
        return whole_sequences.logits(self, batch, remat)

    def logprobs(
        self,
        tokens: ArrayLike,  # [..., length]
        targets: ArrayLike,  # [..., length] the token that follows each; negative for none
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        remat: bool = True,
    ) -> jax.Array:
        """The targets' logprobs [..., length], and 0 for none. It never holds all the logits."""
        batch = checked(self, Batch(tokens, positions, segment_ids, routed_experts, targets))
        return whole_sequences.logprobs(self, batch, temperature, remat)
