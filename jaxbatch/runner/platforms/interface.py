"""What the runner does differently on a CPU and on a GPU."""

from typing import Any, NamedTuple

from jaxbatch.kernels.recurrent_state import CPU_LOOPS, GPU_LOOPS, LoopSizes


class Platform(NamedTuple):
    is_gpu: bool
    max_num_seqs: int  # these three are the defaults of the options
    max_num_batched_tokens: int
    unroll_layers: bool
    smallest_bucket: int
    most_step_programs: int | None
    weight_rate: float  # bytes a second that a step of many decodes typically gets through
    loop_sizes: LoopSizes


CPU = Platform(
    is_gpu=False,
    max_num_seqs=64,
    max_num_batched_tokens=512,
    unroll_layers=False,
    smallest_bucket=1,
    most_step_programs=None,
    weight_rate=1e9,
    loop_sizes=CPU_LOOPS,
)
GPU = Platform(
    is_gpu=True,
    max_num_seqs=256,
    max_num_batched_tokens=4096,
    # The host would drive a loop over layers, and XLA may copy each layer out of the stack.
    unroll_layers=True,
    # Eight rows take a GPU no longer than one, and for one XLA widens the matrices to float32.
    smallest_bucket=8,
    most_step_programs=25,
    weight_rate=1.5e12,
    loop_sizes=GPU_LOOPS,
)


def platform_of(device: Any) -> Platform:
    return CPU if device.platform == "cpu" else GPU
