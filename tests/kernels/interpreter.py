"""Runs the GPU kernels' own bodies on a CPU, in Pallas' interpreter. `wgmma` needs JAX 0.12."""

from contextlib import contextmanager
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxbatch.kernels.gpu import instructions, matmul_kernel, registers, widening
from jaxbatch.kernels.gpu.attention import MosaicAttention
from jaxbatch.kernels.gpu.cut_search import MosaicCutSearch
from jaxbatch.kernels.gpu.matmul import MosaicMatmul
from jaxbatch.kernels.reference.hybrid import HybridKernels
from jaxbatch.runner import setup
from jaxbatch.runner.platforms import CPU, GpuPlatform
from jaxbatch.runner.platforms.kernel_choice import capability_of

FORMS = {"ampere": (False, False), "portable": (True, False), "hopper": (True, True)}


def parameters(detect_races=False):
    # With few simulated copy engines, unrelated copies look ordered and hide races.
    return plgpu.InterpretGPUParams(detect_races=detect_races, num_tma_threads_per_device=64)


def attention(form, target_blocks=2, min_split_blocks=4, detect_races=False):
    return MosaicAttention(*FORMS[form], target_blocks, min_split_blocks, parameters(detect_races))


def matmul(form, target_blocks=2, detect_races=False):
    return MosaicMatmul(*FORMS[form], target_blocks, parameters(detect_races))


@contextmanager
def stand_ins(ordered=True):
    """For the instructions that the interpreter lacks.

    `cp.async` copies at once. It yields a log in which a copy is "copy", and a wait is the number
    of copies that it would have left in flight. On a mesh the log cannot be `ordered`.
    """
    copy, log = plgpu.copy_gmem_to_smem, []

    def record(event):
        jax.debug.callback(lambda: log.append(event), ordered=ordered)

    def mma(total, left, right):
        return total + jnp.dot(left, right, preferred_element_type=jnp.float32)

    def copy_gmem_to_smem(source, target, barrier=None, **options):
        if barrier is not None:
            return copy(source, target, barrier, **options)
        target[...] = source[...]
        record("copy")

    replaced = {"mma": mma, "copy_gmem_to_smem": copy_gmem_to_smem, "wait_gmem_to_smem": record}
    with (
        patch.multiple(plgpu, **replaced),
        patch.object(instructions, "move_bits", move_bits),
        patch.multiple(registers, **REGISTER_STAND_INS),
        patch.object(widening, "rebias", rebias),
        patch.object(
            matmul_kernel, "store_transposed", lambda ref, x: instructions.store(ref, x.T)
        ),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield log


@contextmanager
def interpreted(kernel, form, **options):
    """Makes a kernel of the delta rule or the indexer, and fails if its threads race. If there is a
    card, the kernel runs on that instead."""
    if jax.default_backend() == "gpu":
        has_tma = capability_of(jax.devices()[0]) >= (9, 0)
        yield kernel(FORMS[form][0] and has_tma, **options)
        return
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    with stand_ins():
        yield kernel(FORMS[form][0], interpret=parameters(detect_races=True), **options)
    interpret_pallas_call.reset_gpu_interpret_mode_state()


def move_bits(words, left, mask, fill, layout):
    """As a card does it: bits cross between the two words of a register."""
    pairs = words.view(jnp.uint32)
    return (pairs << left if left > 0 else pairs >> -left).view(jnp.uint16) & mask | fill


def append(ref, firsts, values, kept):
    places = jnp.where(kept, firsts[:, None] + kept.cumsum(1) - 1, ref.shape[0])
    ref[...] = ref[...].at[places].set(values, mode="drop")


REGISTER_STAND_INS = {
    "append": append,
    "as_left_operand": lambda totals: totals.astype(jnp.bfloat16),
    "load_transposed": lambda ref: ref[...].T,
    "store_transposed": lambda ref, x: instructions.store(ref, x.T),
}


def rebias(bits, exponent):
    """XLA on a CPU takes subnormal numbers for zero, so this looks the product up."""
    with np.errstate(all="ignore"):
        table = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype("f8") * 2.0**exponent
        table = table.astype(jnp.bfloat16)
    shape = jax.ShapeDtypeStruct(bits.shape, jnp.bfloat16)
    return jax.pure_callback(lambda bits: table[np.asarray(bits)], shape, bits)


def gpu_on_cpus(kernel=None, matmul=None):
    """A GPU's platform, but with the host's memory, and a CPU's attention or `kernel`."""
    platform = GpuPlatform()
    platform.free_memory, platform.default_pages = CPU.free_memory, CPU.default_pages
    platform.attention = (lambda *needs: kernel) if kernel else CPU.attention
    platform.matmul = lambda *needs: matmul
    platform.hybrid = lambda *needs, checked: HybridKernels(platform.loop_sizes)
    return platform


@contextmanager
def cpus_as_gpus(form=None, matmul=None, **options):
    """Engines that are made meanwhile take a GPU's defaults and layout of weights, and with a
    `form` its kernels too."""
    platform = gpu_on_cpus(form and attention(form, **options), matmul)
    with patch.object(setup, "platform_of", lambda device: platform), stand_ins(ordered=False):
        yield


def cut_search(detect_races=True):
    return MosaicCutSearch(2, parameters(detect_races))
