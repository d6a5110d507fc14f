"""A range of layers and their pools of state: what one stage of a pipeline holds and runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbatch.models.layers import DecoderLayer

Pool = dict[str, jax.Array]  # by the layer's name for it: [layers * pages, heads, page_size, dim]
Pools = list[Pool]  # one for each kind of layer
# Runs (layer, its index among its kind, activations, its kind's pool) -> (activations, pool).
RunLayer = Callable[[DecoderLayer, jax.Array | int, Any, Pool], tuple[Any, Pool]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stage:
    """Layers of equal structure are of one *kind*, and share a pool and a compiled body.

    Looped, `kinds[k]` is one layer whose weights are stacked. Unrolled, it is a list of layers.
    """

    kinds: list[Any]
    order: tuple[tuple[int, int], ...] = field(metadata={"static": True})  # kind, index within it
    unrolled: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, layers: Sequence[DecoderLayer], unrolled: bool) -> "Stage":
        """From described layers. Looped, each leaf becomes a `Stacked` list of tensors."""
        members: dict[Any, list[DecoderLayer]] = {}
        order = []
        for layer in layers:
            leaves, structure = jax.tree.flatten(layer)
            kind = (structure, tuple(leaf.shape for leaf in leaves))
            members.setdefault(kind, []).append(layer)
            order.append((list(members).index(kind), len(members[kind]) - 1))
        kinds = [
            same if unrolled else jax.tree.map(lambda *leaves: Stacked(leaves), *same)
            for same in members.values()
        ]
        return cls(kinds, tuple(order), unrolled)

    def pool_shapes(self, num_pages: int, page_size: int, dtype: jnp.dtype) -> list[dict[str, Any]]:
        shapes = []
        for number, kind in enumerate(self.kinds):
            rows = num_pages * sum(k == number for k, _ in self.order)
            state = (kind[0] if self.unrolled else kind).paged_state()
            shapes.append(
                {
                    name: jax.ShapeDtypeStruct((rows, heads.count, page_size, dim), dtype)
                    for name, (heads, dim) in state.items()
                }
            )
        return shapes

    def run(self, run_layer: RunLayer, x: Any, pools: Pools) -> tuple[Any, Pools]:
        def apply(kind: int, index: Any, x: Any, pools: Pools) -> tuple[Any, Pools]:
            if self.unrolled:
                layer = self.kinds[kind][index]
            else:
                pick = partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
                layer = jax.tree.map(pick, self.kinds[kind])
            x, pool = run_layer(layer, index, x, pools[kind])
            return x, [*pools[:kind], pool, *pools[kind + 1 :]]

        if self.unrolled:
            for kind, index in self.order:
                x, pools = apply(kind, index, x, pools)
            return x, pools

        # The pools are in the carry. As the loop's inputs and outputs, XLA would copy them.
        bodies = [partial(apply, kind) for kind in range(len(self.kinds))]

        def step(carry: tuple[Any, Pools], entry: jax.Array) -> tuple[tuple[Any, Pools], None]:
            return lax.switch(entry[0], bodies, entry[1], *carry), None

        return lax.scan(step, (x, pools), jnp.array(self.order, jnp.int32))[0]


@dataclass(frozen=True)
class Stacked:
    """The same weight of several layers, to be loaded as one array."""

    tensors: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.tensors), *self.tensors[0].shape)


def copy_page(pools: Pools, source: jax.Array, target: jax.Array, num_pages: int) -> Pools:
    def copy(pool: jax.Array) -> jax.Array:
        layers = jnp.arange(0, len(pool), num_pages)
        return pool.at[layers + target].set(pool[layers + source])

    return jax.tree.map(copy, pools)
