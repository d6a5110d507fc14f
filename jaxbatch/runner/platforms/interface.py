"""What a platform decides."""

from typing import Any, Protocol

from jaxbatch.kernels.attention import PagedAttention
from jaxbatch.kernels.recurrent_state import LoopSizes
from jaxbatch.kernels.sampling import CutSearch
from jaxbatch.loader.sharding import Place
from jaxbatch.runner.mesh import Mesh
from jaxbatch.runner.platforms.free_memory import FreeMemory


class Platform(Protocol):
    max_num_seqs: int  # these three are the defaults of the options
    max_num_batched_tokens: int
    unroll_layers: bool
    smallest_bucket: int
    most_step_programs: int | None
    weight_rate: float  # bytes a second that a step of many decodes typically gets through
    loop_sizes: LoopSizes
    keeps_bfloat16: bool  # whether such weights stay narrow when the activations are float32

    def default_dtype(self, stored: Any) -> str:
        """For `dtype="auto"`, from the type that config.json names."""

    def lay_out(self, layer: Any, sizes: Place) -> Any:
        """A described layer as the devices hold it. The given one does not change."""

    def attention(self, backend: str, *needs: Any) -> PagedAttention:
        """Takes the arguments of `choose_attention`."""

    def cut_search(self, backend: str, device: Any, checked: bool) -> CutSearch | None:
        """The kernel for top-k and top-p, or None for XLA."""

    def compiler_options(self, mesh: Mesh) -> dict[str, Any]: ...

    def free_memory(self, devices: list[Any]) -> FreeMemory:
        """On the fullest of this process's devices."""

    def default_pages(self, fitting: int, wanted: int, footprint: Any, free: FreeMemory) -> int:
        """How many of the `fitting` pages to take. `max_model_len` asks for `wanted` of them."""

    def copied_by_experts(self, count: int, width: int, inner: int, pairs: int) -> int:
        """The entries that a layer's experts copy, for `pairs` of a token and an expert."""
