"""Compiles the runner's programs, counts them, and keeps them on disk between processes."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as cache_internals  # no public call names an entry
from jax.experimental.compilation_cache import compilation_cache

from jaxbatch.runner.mesh import Mesh
from jaxbatch.runner.platforms import platform_of

_LOWERING = threading.RLock()
_read_entry = cache_internals.get_executable_and_time


class Flat:
    """A pytree flattened once. Flattening modules at every launch would cost milliseconds."""

    def __init__(self, leaves: Any, structure: Any) -> None:
        self.structure = structure
        self.hold(leaves)

    def hold(self, leaves: Any) -> None:
        self.leaves = leaves
        self.types = " ".join(leaf.dtype.name for leaf in leaves)  # other types, other programs

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        return cls(*jax.tree.flatten(tree))


class Programs:
    """Runs functions on every device's blocks. Each set of static keywords is one program."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.compiled: dict[Any, jax.stages.Compiled] = {}
        self.options = platform_of(mesh.device).compiler_options(mesh)

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        donate: tuple[int, ...] = (),
        owner: str | None = None,
        **static: Any,
    ) -> Any:
        """The shapes of `args` must follow from `owner` and `static`."""
        key, arrays = (function, owner, *static.values()), list(args)
        for index, arg in enumerate(args):
            if type(arg) is Flat:
                key, arrays[index] = (*key, arg.types), arg.leaves

        def lower() -> jax.stages.Lowered:
            jitted = on_blocks(bind(function, args, static), self.mesh.sharding, donate)
            with without_tracebacks():
                return jitted.lower(*arrays)

        return self._launch(key, lower, arrays)

    def _launch(self, key: Any, lower: Callable[[], Any], arrays: list[Any]) -> Any:
        if (program := self.compiled.get(key)) is None:
            program = self.compiled[key] = lower().compile(self.options)
        return program(*arrays)


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """A program records the Python stack that made it. If that differs between processes, JAX 0.12
    takes the programs for different ones, and their collectives never meet."""
    name = "jax_traceback_in_locations_limit"
    with _LOWERING:
        before = getattr(jax.config, name)
        jax.config.update(name, 0)
        try:
            yield
        finally:
            jax.config.update(name, before)


def on_blocks(function: Callable[..., Any], sharding: Any, donate: tuple[int, ...] = ()) -> Any:
    mesh, spec = sharding.mesh, sharding.spec
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped, in_shardings=sharding, out_shardings=sharding, donate_argnums=donate)


def bind(
    function: Callable[..., Any], args: tuple[Any, ...], static: dict[str, Any]
) -> Callable[..., Any]:
    """`function` of its arrays alone, taking each `Flat` argument as its leaves."""
    structures = [arg.structure if isinstance(arg, Flat) else None for arg in args]

    def bound(*arrays: Any) -> Any:
        trees = [a if s is None else jax.tree.unflatten(s, a) for s, a in zip(structures, arrays)]
        return function(*trees, **static)

    bound.__name__ = function.__name__  # the program's name in profiles
    return bound


def enable_disk_cache() -> None:
    """Turn on JAX's persistent cache for this process, in the user's folder if they chose one."""
    if jax.config.jax_compilation_cache_dir is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxbatch"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            warnings.warn(f"programs will not be cached on disk: {error}", stacklevel=2)
            return
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether to use one
    # JAX skips programs that compile within a second, which is most of ours.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    cache_internals.get_executable_and_time = _read_or_remove


def _read_or_remove(cache_key: str, *args: Any, **options: Any) -> Any:
    """JAX never writes over an entry. One that a crash has cut short would warn at every start."""
    try:
        return _read_entry(cache_key, *args, **options)
    except Exception:
        with suppress(OSError):
            Path(jax.config.jax_compilation_cache_dir, f"{cache_key}-cache").unlink()
            return None, None
        raise
