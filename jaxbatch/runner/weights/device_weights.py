"""The weights on a mesh's devices: replacing them, and parking them in host memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.loader.sharding import Place
from jaxbatch.loader.weights import Weights
from jaxbatch.runner.compilation import Flat, without_tracebacks
from jaxbatch.runner.setup import Setup


class DeviceWeights:
    """`ends` and `stages` stay the same objects, whatever becomes of their arrays."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.ends, self.stages = map(Flat.of, setup.loader.load(setup.described))
        self._offloaded: list[dict[Place, np.ndarray]] | None = None

    def offload(self) -> None:
        if self._offloaded is None:
            by_leaf = map(self._setup.mesh.blocks, self._arrays)
            self._offloaded = [{p: np.array(block) for p, block in own.items()} for own in by_leaf]
            _delete(self._arrays)

    def restore(self) -> None:
        if self._offloaded is not None:
            arrays = [self._setup.mesh.put(blocks.__getitem__) for blocks in self._offloaded]
            self._hold(jax.block_until_ready(arrays))

    @contextmanager
    def replacing(self, weights: Weights) -> Iterator[Callable[[], None]]:
        """Loads new weights beside the old. Calling what it yields puts them in their place."""
        loader = replace(self._setup.loader, weights=weights)
        leaves = jax.tree.leaves(self._setup.described)
        new = loader.reload(leaves, [array.dtype for array in self._arrays])

        def commit() -> None:
            old = self._arrays
            if self._offloaded is None and all(a.dtype == b.dtype for a, b in zip(old, new)):
                with without_tracebacks():
                    self._hold(jax.block_until_ready(list(map(_overwrite, old, new))))
            else:
                _delete(old)
                self._hold(new.copy())
                new.clear()

        try:
            yield commit
        finally:
            _delete(new)

    def close(self) -> None:
        self._offloaded = None
        _delete(self._arrays)

    @property
    def _arrays(self) -> list[jax.Array]:
        return [*self.ends.leaves, *self.stages.leaves]

    def _hold(self, arrays: list[jax.Array]) -> None:
        count, self._offloaded = len(self.ends.leaves), None
        self.ends.hold(arrays[:count])
        self.stages.hold(arrays[count:])


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(old: jax.Array, new: jax.Array) -> jax.Array:
    """Reuses the old buffer: if weights moved into the KV cache's space, it might not fit again."""
    return jnp.copy(new)


def _delete(arrays: list[jax.Array]) -> None:
    for array in arrays:
        array.delete()
