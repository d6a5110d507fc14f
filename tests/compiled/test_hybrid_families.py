"""What recurrent layers and the indexer may compile to. It needs a CUDA extra, and no card.

A process can compile for only one kind of card, so the tests run this file as a program for each.
"""

import json
import re
import sys
from pathlib import Path

import pytest

from jaxbatch import SamplingParams
from jaxbatch.config import EngineConfig
from jaxbatch.estimate.report import estimate
from jaxbatch.estimate.workload import Workload
from scripts.benchmarks.gpu_checks.common import model_folder
from tests.compiled.per_card import compile_for_each, without_fallbacks


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": [f"{k}_attention" for k in kinds]}


SMALL_VOCABULARY = {"vocab_size": 1024, "pad_token_id": 0, "dtype": "bfloat16"}
# Qwen3.5-27B. The figures of a layer are the mean of all but the first: one period of four.
QWEN = SMALL_VOCABULARY | layers("linear", "linear", "linear", "full", "linear")
QWEN |= {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408}
QWEN |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
TWO_LINEAR = QWEN | layers("linear", "linear")
# The two small projections of Gated DeltaNet stay in bfloat16.
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8 |= {"modules_to_not_convert": ["in_proj_a", "in_proj_b", "lm_head"]}
# GLM-5.3-Flash is transformers' defaults with pools of 4. Experts have budgets of their own.
GLM = SMALL_VOCABULARY | layers("linear", "indexed", "linear") | {"index_kpool": 4}
GLM = {"model_type": "glm5_next", "text_config": GLM | {"mlp_layer_types": ["dense"] * 3}}
MILLION, EIGHT_CARDS = 1_000_000, {"tensor_parallel_size": 8, "max_num_seqs": 64}
CASES = {
    "h200": {
        "qwen": (QWEN, Workload(32, 1024, False), {}),
        "qwen fp8": (TWO_LINEAR | {"quantization_config": FP8}, Workload(32, 1024, False), {}),
        "qwen prefill": (TWO_LINEAR, Workload(1, 4096, True), {"max_num_seqs": 256}),
        "glm": (GLM, Workload(8, MILLION, False), EIGHT_CARDS),
    },
    "a100": {"glm prefill": (GLM, Workload(1, MILLION, True), {"max_num_batched_tokens": 1024})},
}
KERNELS = "delta_tokens", "prepare_tiles", "delta_tiles", "score_pools", "keep_best", "sinkhorn"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    module = "tests.compiled.test_hybrid_families"
    return without_fallbacks(compile_for_each(CASES, module, tmp_path_factory))


@pytest.fixture
def reports(compiled):
    return {case: report for own, _ in compiled.values() for case, report in own.items()}


@pytest.mark.parametrize("case", [case for own in CASES.values() for case in own])
def test_the_host_drives_no_loop_and_operands_are_aligned(reports, case):
    report = reports[case]
    assert report["total"]["loops"] == report["total"]["branches"] == 0
    assert report["unaligned_operands"] == []
    forward = report["programs"]["forward"]
    assert report["num_cards"] > 1 or (forward["cuda_graphs"], forward["outside_graphs"]) == (1, 0)


@pytest.mark.parametrize("case", ["qwen", "qwen fp8"])
def test_a_qwen_layer_takes_22_kernels_and_writes_25_mb_beside_its_state(reports, case):
    layer = reports[case]["layer"]
    print(layer["kernels"], beside_state := layer["bytes_written"] - layer["kv_bytes_written"])
    assert 5 <= layer["kernels"] <= 22
    assert 1e6 < beside_state <= 25e6


def test_a_decode_passes_once_over_the_weights_and_the_state(reports):
    delta, attention, mlp = 5120 * (16480 + 6144), 5120 * (14336 + 6144), 3 * 5120 * 17408
    matrices, kv = 32 * 48 * 128 * 128 * 4, 32 * 1024 * 2 * 4 * 256 * 2
    floor = (3 * (2 * delta + 2 * matrices) + 2 * attention + kv) / 4 + 2 * mlp
    layer = reports["qwen"]["layer"]
    print(ratio := (layer["bytes_read"] + layer["bytes_written"]) / floor)
    assert 1 <= ratio <= 1.05


def test_a_prefill_does_little_more_arithmetic_than_its_projections(reports):
    floor = 2 * 4096 * 5120 * (16480 + 6144 + 3 * 17408)
    print(ratio := reports["qwen prefill"]["layer"]["flops"] / floor)
    assert 1.001 <= ratio <= 1.02  # the rest is in tiles


def test_a_million_tokens_cost_one_read_of_the_pools_keys(reports):
    report, keys = reports["glm"], 8 * MILLION // 4 * 128 * 2
    moved = report["total"]["bytes_read"] + report["total"]["bytes_written"]
    print(report["layer"], ratio := moved / (keys + report["memory"]["weight_bytes"]))
    assert 1 <= ratio <= 1.25
    assert report["layer"]["kernels"] <= 50
    assert report["layer"]["collectives"] == {"all-reduce": 2}


@pytest.mark.parametrize("case", ["qwen prefill", "glm prefill"])
def test_a_prefills_temporaries_are_bounded_and_no_state_is_copied(reports, case):
    """All scores at once would take 1.07 GB, and a layer's states over 0.8 GB."""
    print(temporaries := reports[case]["memory"]["temporary_bytes"])
    assert 1e8 < temporaries < 1e9


@pytest.mark.parametrize("card", CASES)
def test_every_kernel_is_used_and_none_spills_registers(compiled, card):
    logs = compiled[card][1]
    for kernel in KERNELS:
        assert any(name.startswith(kernel) and "spill stores" in log for name, log in logs.items())
    assert [name for name, log in logs.items() if re.search(r"[1-9]\d* bytes spill", log)] == []


def compile_cases(card):
    for name, (model, workload, options) in CASES[card].items():
        with model_folder(model) as folder:
            config = EngineConfig(model=folder, **options)
            yield name, estimate(config, SamplingParams(temperature=0), card, workload)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(dict(compile_cases(sys.argv[1]))))
