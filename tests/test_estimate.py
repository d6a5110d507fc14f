"""What `estimate` reads from HLO, and what it refuses. `tests/compiled` compiles for cards."""

from importlib.util import find_spec
from typing import get_args

import pytest

from jaxbatch import InputError, SamplingParams
from jaxbatch.config import EngineConfig
from jaxbatch.entrypoints.estimate import CardName
from jaxbatch.estimate.cards import CARDS
from jaxbatch.estimate.hlo import Module
from jaxbatch.estimate.launches import launches_of, unaligned_operands
from jaxbatch.estimate.report import estimate
from jaxbatch.estimate.workload import Workload, floors_of, output_of
from jaxbatch.runner.setup import Setup
from tests.support.helpers import mesh
from tests.support.processes import PATIENCE

HLO = """HloModule jit_step

%write (pool: bf16[100,8], at: s32[4,1], table: bf16[1000,8]) -> bf16[100,8] {
  %pool = bf16[100,8]{1,0} parameter(0)
  %at = s32[4,1]{1,0} parameter(1)
  %table = bf16[1000,8]{1,0} parameter(2)
  %rows = bf16[4,8]{1,0} gather(%table, %at), offset_dims={1}
  ROOT %scatter = bf16[100,8]{1,0} scatter(%pool, %at, %rows), to_apply=%last
}

%sliced (packed: s32[96]) -> f32[4] {
  %packed = s32[96]{0} parameter(0)
  %slice.1 = s32[32]{0} slice(%packed), slice={[40:72]}
  %view = s32[4,8]{1,0} bitcast(%slice.1)
  ROOT %inner = f32[4]{0} custom-call(%view), custom_call_target="mosaic_gpu_v2"
}

%body (x.1: bf16[4,8]) -> bf16[4,8] {
  %x.1 = bf16[4,8]{1,0} parameter(0)
  ROOT %sum = bf16[4,8]{1,0} all-reduce(%x.1), to_apply=%add
}

ENTRY %main (p: bf16[100,8], a: s32[4,1], t: bf16[1000,8], x: bf16[4,8]) -> bf16[4,8] {
  %p = bf16[100,8]{1,0} parameter(0)
  %a = s32[4,1]{1,0} parameter(1)
  %t = bf16[1000,8]{1,0} parameter(2)
  %x = bf16[4,8]{1,0} parameter(3)
  %one = s32[1]{0} constant({1})
  %fusion = bf16[100,8]{1,0} fusion(%p, %a, %t), kind=kInput, calls=%write
  %gemm = (bf16[4,1000]{1,0}, s8[4096]{0}) custom-call(%x, %t), GEMM
  %ours = f32[4]{0} custom-call(%a, /*index=1*/%one), MOSAIC
  ROOT %loop = bf16[4,8]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
""".replace(
    "GEMM", 'backend_config={"gemm_backend_config":{"lhs_contracting_dimensions":["1"]}}'
).replace(
    "MOSAIC", 'custom_call_target="mosaic_gpu_v2", metadata={op_name="layer_0/mine/mpmd_map"}'
)


def test_a_launch_counts_only_what_it_touches():
    write, gemm, ours, loop, inside = launches_of(Module(HLO), pools={(100, 8)})
    assert (write.read, write.written, write.kv_written) == (4 * 4 + 4 * 8 * 2, 0, 4 * 8 * 2)
    assert (gemm.read, gemm.written) == (2 * 8 * (4 + 1000), 2 * 4 * 1000)
    assert gemm.flops == 2 * 4 * 1000 * 8
    assert (ours.name, loop.kind) == ("mine", "loop")
    assert (inside.kind, inside.name, inside.repeats) == ("collective", "all-reduce", 3)


def test_a_kernels_operand_may_be_neither_a_slice_nor_a_constant():
    assert unaligned_operands(Module(HLO)) == ["inner: slice.1", "ours: one"]


def test_the_command_offers_every_card():
    assert get_args(CardName) == tuple(CARDS)


def step_of(folder, workload, params=None, **options):
    config = EngineConfig(model=folder, dtype="bfloat16", max_num_batched_tokens=64, **options)
    setup = Setup.of(config)
    return output_of(workload, setup, config, params or SamplingParams()), setup


@pytest.mark.parametrize(
    ("workload", "options", "chunks"),
    [
        (Workload(12, 100, False), mesh(2, 1, 2), [(99, 1)] * 3),
        (Workload(5, 30, True), {}, [(0, 30)] * 2),
        (Workload(5, 200, True), {}, [(136, 64)]),
    ],
)
def test_a_step_takes_its_share_of_the_batch(tiny_folder, workload, options, chunks):
    output, _ = step_of(tiny_folder("llama"), workload, **options)
    assert [(chunk.start, len(chunk.tokens)) for chunk in output.chunks] == chunks


def test_the_floor_reads_only_the_window_and_the_chosen_experts(tiny_folder):
    floors = floors_of(*step_of(tiny_folder("mixtral"), Workload(1, 100, False)))
    attention, norms, router, expert = 2 * 64 * (64 + 32), 2 * 64, 64 * 5, 3 * 64 * 40
    token_kv = 2 * 2 * 32
    layer = 2 * (attention + norms + 2 * expert) + 4 * router + 13 * token_kv
    assert floors.bytes_read == pytest.approx(2 * layer + 2 * 211 * 64)
    assert floors.bytes_written == 2 * token_kv


@pytest.mark.parametrize(
    ("workload", "params", "reason"),
    [
        (Workload(65, 10, False), None, "raise --max-num-seqs"),
        (Workload(1, 512, False), None, "max_model_len=512"),
        (Workload(1, 10, False), SamplingParams(logprobs=21), "exceeds max_logprobs"),
    ],
)
def test_a_step_that_the_engine_would_not_run_is_refused(tiny_folder, workload, params, reason):
    with pytest.raises(InputError, match=reason):
        step_of(tiny_folder("llama"), workload, params)


@pytest.mark.parametrize("options", [{"workers": "a:1"}, {"speculative_config": {"model": "m"}}])
def test_other_hosts_and_models_are_refused(options):
    with pytest.raises(InputError, match="estimate covers one"):
        estimate(
            EngineConfig(model="m", **options), SamplingParams(), "h100", Workload(1, 1, False)
        )


@pytest.mark.skipif(find_spec("jax_plugins") is not None, reason="a CUDA extra is installed")
def test_without_a_cuda_extra_the_command_names_it(tiny_folder, start):
    process = start(["-m", "jaxbatch", "estimate", "--model", tiny_folder("llama")])
    assert process.popen.wait(PATIENCE) == 2
    assert process.output.startswith("error: ") and "cuda12" in process.output
