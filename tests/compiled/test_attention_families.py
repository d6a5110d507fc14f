"""What layers with latents, wide heads or sinks may compile to. It needs a CUDA extra, and no card.

A process can compile for only one kind of card, so this file is also the program that compiles.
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

CARDS, BATCH, CONTEXT, CHOSEN, WINDOW = ("h100", "a100"), 32, 4096, 2048, 128
# Real attention, beside small MLPs. Two layers give the second one's figures.
SHORT = {"num_hidden_layers": 2, "vocab_size": 1024, "intermediate_size": 512, "pad_token_id": 0}
SHORT |= {"hidden_size": 1024, "max_position_embeddings": 8192, "dtype": "bfloat16"}
MLA = SHORT | {"model_type": "deepseek_v3", "first_k_dense_replace": 2, "q_lora_rank": 1536}
MLA |= {"num_attention_heads": 16, "num_key_value_heads": 16}  # one card's share of eight
MLA |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
INDEXER = {"index_topk": CHOSEN, "index_n_heads": 32, "index_head_dim": 128}
WINDOWS = SHORT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
GEMMA = WINDOWS | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
GEMMA |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
GEMMA |= {"num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": True}
GPT_OSS = WINDOWS | {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 4}
GPT_OSS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["*attn"]}}
MODELS = {
    "dense MLA": MLA,
    "sparse MLA": MLA | INDEXER | {"model_type": "deepseek_v32"},
    "Gemma 4": GEMMA,
    "gpt-oss": GPT_OSS,
}

each_card = pytest.mark.parametrize("card", CARDS)


def reports(card):
    for name, model in MODELS.items():
        with model_folder(model) as folder:
            config, params = EngineConfig(model=folder), SamplingParams(temperature=0)
            yield name, estimate(config, params, card, Workload(BATCH, CONTEXT, False))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    module = "tests.compiled.test_attention_families"
    return without_fallbacks(compile_for_each(CARDS, module, tmp_path_factory))


@each_card
@pytest.mark.parametrize(
    ("model", "kernels", "written"),
    [
        ("dense MLA", 18, 13e6),
        ("sparse MLA", 32, 15e6),
        ("Gemma 4", 18 + 5, 6e6),  # five make its KV cache group's work list, once for all layers
        ("gpt-oss", 26, 4e6),
    ],
)
def test_a_step_is_one_graph_whose_layers_copy_no_weights(compiled, card, model, kernels, written):
    report = compiled[card][0][model]
    layer, forward = report["layer"], report["programs"]["forward"]
    print(layer["kernels"], beside_kv := layer["bytes_written"] - layer["kv_bytes_written"])
    assert (forward["cuda_graphs"], forward["outside_graphs"]) == (1, 0)
    assert forward["loops"] == forward["branches"] == 0
    assert report["attention"] != "xla" and report["unaligned_operands"] == []
    assert 5 <= layer["kernels"] <= kernels
    assert 1e5 < beside_kv <= written


@each_card
@pytest.mark.parametrize(
    ("model", "sequence_bytes"),
    [
        ("dense MLA", 2 * CONTEXT * 576 * 2),
        ("sparse MLA", 2 * (CHOSEN * 576 + CONTEXT * 128) * 2),  # the indexer reads all its keys
        ("Gemma 4", 2 * (WINDOW * 8 * 256 + CONTEXT * 2 * 512) * 2),
        ("gpt-oss", 2 * (WINDOW + CONTEXT) * 8 * 64 * 2),
    ],
)
def test_a_step_reads_little_more_than_its_weights_and_cache(compiled, card, model, sequence_bytes):
    report = compiled[card][0][model]
    floor = report["memory"]["weight_bytes"] + BATCH * sequence_bytes
    print(ratio := report["programs"]["forward"]["bytes_read"] / floor)
    assert report["floor"]["bytes_read"] == pytest.approx(floor, rel=0.01)  # but for the embedding
    assert 0.99 <= ratio <= 1.1


@each_card
def test_no_kernel_spills_registers(compiled, card):
    logs = compiled[card][1]
    for kernel in ("paged_attention", "sparse_attention", "merge_splits"):
        assert any(name.startswith(kernel) and "spill stores" in log for name, log in logs.items())
    assert [name for name, log in logs.items() if re.search(r"[1-9]\d* bytes spill", log)] == []


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(dict(reports(sys.argv[1]))))
