"""Runs the runner's code on stand-ins for its arrays, which compiles every program that it would
launch and runs none. `warmup` compiles in parallel this way, and `estimate` for an absent card."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from tqdm import tqdm

from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.mesh import Mesh
from jaxbatch.runner.setup import Setup
from jaxbatch.runner.weights.placement import Loader

_MOST_THREADS = 16  # each compilation of a large model takes up to a gigabyte


class StandIn(jax.ShapeDtypeStruct):
    """An array with a shape and no values."""

    def addressable_data(self, index: int) -> Self:
        return self

    def copy_to_host_async(self) -> None:
        """There is nothing to copy."""


class _StandInMesh(Mesh):
    def zeros(self, like: Any) -> Any:
        rows, *rest = like.shape
        return StandIn((rows * self.num_devices, *rest), like.dtype)

    def spread(self, blocks: np.ndarray) -> Any:
        return self.zeros(blocks[0, 0])


class _StandInLoader(Loader):
    def load(self, described: Any) -> Any:
        return jax.tree.map(self.mesh.zeros, self.blocks(described))


class Program(NamedTuple):
    name: str
    compiled: Future[jax.stages.Compiled]
    results: Any  # stand-ins


class AheadOfTime(Programs):
    """Build a runner from its `setup`, with it as the programs. Leaving it ends the compiling."""

    def __init__(self, setup: Setup, known: dict[Any, jax.stages.Compiled] | None = None) -> None:
        mesh = _StandInMesh(list(setup.mesh.sharding.mesh.devices.flat), setup.mesh.sizes)
        super().__init__(mesh)
        loader = _StandInLoader(setup.loader.weights, mesh, setup.dtype)
        self.setup = replace(setup, mesh=mesh, loader=loader, moves_pages=False)
        self.programs: dict[Hashable, Program] = {}
        self.launched = Counter[Hashable]()
        self._known = known or {}
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _launch(self, key: Any, lower: Callable[[], Any], arrays: list[Any]) -> Any:
        if key not in self.programs:
            if known := self._known.get(key):
                compiled, results = self._threads.submit(lambda: known), known.out_info
            else:  # lowering holds Python's lock, and compiling does not
                lowered = lower()
                compiled = self._threads.submit(lowered.compile, self.options)
                results = lowered.out_info
            results = jax.tree.map(lambda x: StandIn(x.shape, x.dtype), results)
            self.programs[key] = Program(key[0].__name__, compiled, results)
        self.launched[key] += 1
        return self.programs[key].results


def compile_ahead(
    setup: Setup, programs: Programs, launch_all: Callable[[AheadOfTime], Iterator[None]]
) -> Iterator[None]:
    """Gives `programs` all that `launch_all` launches. All processes yield equally often."""
    bar = tqdm(desc="Compiling", unit="program", total=0, leave=False, disable=None)
    with bar, AheadOfTime(setup, programs.compiled) as ahead:

        def show_progress() -> None:
            bar.total = len(ahead.programs)
            bar.n = sum(program.compiled.done() for program in ahead.programs.values())
            bar.refresh()

        for _ in launch_all(ahead):
            show_progress()
            yield
        for key, program in ahead.programs.items():
            programs.compiled[key] = program.compiled.result()
            show_progress()
            yield
