"""The promise for models with experts, on meshes with and without expert parallelism."""

import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxbatch import LLM, InputError
from jaxbatch.config import EngineConfig
from jaxbatch.kernels.reference.attention import GpuXlaAttention
from jaxbatch.layers.moe import SharedAndRoutedExperts
from jaxbatch.loader.source import ModelSource
from jaxbatch.loader.weights import stored_tensors
from jaxbatch.models.families import FAMILIES
from jaxbatch.models.qwen3_moe import Qwen3Moe
from jaxbatch.runner.forward import paged_run
from jaxbatch.runner.input_batch import BatchShape
from jaxbatch.runner.setup import Setup
from tests.conftest import TINY_OPTIONS
from tests.layers.test_moe import GLM
from tests.support.helpers import chosen, greedy, mesh, prompt_logprobs, run
from tests.support.lowering import trace
from tests.support.tiny_models import random_prompt, read_checkpoint, write_checkpoint, write_model
from tests.support.traffic import PARAMS, PROMPTS, assert_same

SPREAD = {"enable_expert_parallel": True}
HALVES = {"prefill_overlap_tokens": 8}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}

UNLIKE_LAYERS = {"model_type": "qwen3_moe", "moe_intermediate_size": 256, "mlp_only_layers": [0]}


@pytest.fixture(scope="module")
def alone(make_llm):
    """The traffic's results on one device, a request at a time."""

    def results(name):
        llm = make_llm(name, enable_prefix_caching=False)
        return [run(llm, [prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]

    return cache(results)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("mixtral", (1, 4, 1), SPREAD | HALVES),  # 5 experts: the last device has none
        ("mixtral", (1, 1, 3), SPREAD | {"unroll_layers": True}),
        # Stages with experts and without, and of unequal depth
        ("qwen3_moe", (4, 1, 1), {"num_pages": 24}),
    ],
    ids=str,
)
def test_a_mesh_gives_the_tokens_of_one_device(make_llm, alone, name, sizes, options):
    with make_llm(name, **mesh(*sizes) | options) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), alone(name))


class WithSharedExperts(Qwen3Moe):
    def layer(self, config, index):
        layer = super().layer(config, index)
        layer.mlp = SharedAndRoutedExperts(SimpleNamespace(**GLM | {"hidden_size": 64}))
        return layer


@pytest.mark.parametrize("options", [mesh(1, 4, 2), mesh(1, 4, 2) | SPREAD], ids=str)
def test_clamps_hold_and_the_shared_expert_counts_once(tmp_path, monkeypatch, options):
    monkeypatch.setitem(FAMILIES, "qwen3_moe", WithSharedExperts)
    config, _ = read_checkpoint(write_model(tmp_path, "qwen3_moe", num_hidden_layers=2))
    source, rng, dtype = ModelSource.open(str(tmp_path)), np.random.default_rng(0), np.dtype("f4")
    tensors = {
        t.name: rng.normal(t.name.endswith("norm.weight"), 0.2, t.stored_shape).astype(dtype)
        for t in stored_tensors(source.describe(dtype))
    }
    prompts = [random_prompt(12, seed) for seed in range(2)]
    with LLM(write_checkpoint(tmp_path, config, tensors), **TINY_OPTIONS | options) as llm:
        results = run(llm, prompts, greedy(6, logprobs=0, prompt_logprobs=0))
    outputs = [result.outputs[0] for result in results]
    tokens = np.array([prompt + out.token_ids for prompt, out in zip(prompts, outputs)])
    plain = jax.jit(lambda model: jax.nn.log_softmax(model(tokens)))(source.load(dtype))
    found = [prompt_logprobs(r) + chosen(o.token_ids, o.logprobs) for r, o in zip(results, outputs)]
    expected = np.take_along_axis(np.asarray(plain[:, :-1]), tokens[:, 1:, None], 2)[..., 0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_model_without_experts_refuses_expert_parallelism(make_llm):
    with pytest.raises(InputError, match="enable_expert_parallel=True, but the model has no exp"):
        make_llm("qwen3", **mesh(1, 2) | SPREAD)


def test_padding_chooses_no_expert(make_llm, monkeypatch):
    pairs, dispatch = [], paged_run.dispatch

    def counted(real, experts, *routed):
        def count(x, choices, shares):
            jax.debug.callback(lambda c: pairs.append((c >= 0).sum()), choices)
            return experts(x, choices, shares)

        count.is_spread = False
        return dispatch(real, count, *routed)

    monkeypatch.setattr(paged_run, "dispatch", counted)
    with make_llm("mixtral") as llm:
        run(llm, [random_prompt(5)], greedy(2))
        jax.effects_barrier()
        assert llm.stats()["padded_tokens"] > 0
        assert sum(pairs) == llm.stats()["scheduled_tokens"] * 2 * 2  # layers, experts


def traced_step(folder, tokens, config, **options):
    """With 64 experts in each of four layers, and no weights."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    values = read_checkpoint(write_model(folder, "mixtral"))[0] | sizes | {"num_local_experts": 64}
    write_checkpoint(folder, values | config, {})
    (folder / "model.safetensors").unlink()
    setup = Setup.of(EngineConfig(model=folder, load_format="dummy", **TINY_OPTIONS | options))
    sizes = {"max_num_seqs": 1, "num_pages": 16, "max_model_len": 64, "buckets": (tokens,)}
    shape = BatchShape(replace(setup.capacity, **sizes), tokens)
    return trace(setup, shape, setup.mesh.sharding, attention=GpuXlaAttention())


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (UNLIKE_LAYERS, {"dtype": "bfloat16"} | mesh(2, 1, 2) | SPREAD),
        (UNLIKE_LAYERS | FP8, {"unroll_layers": True} | mesh(3)),
    ],
)
def test_a_decode_step_copies_no_layers_experts(tmp_path, config, options):
    compiled = traced_step(tmp_path, 1, config, **options).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 256 * 256  # a projection's bytes


@pytest.mark.parametrize(("tokens", "matrices"), [(1, 4), (512, 16)])
def test_on_cuda_the_step_multiplies_few_experts_in_grouped_products(tmp_path, tokens, matrices):
    options = mesh(2, 2, 2) | SPREAD | {"dtype": "bfloat16"}
    lowered = traced_step(tmp_path, tokens, FP8, **options).lower(lowering_platforms=("cuda",))
    products = [line for line in lowered.as_text().splitlines() if "ragged_dot" in line]
    shapes = [re.findall(r"tensor<(\d+)x256x256xbf16>", line) for line in products]
    assert [found for found in shapes if found] == [[str(matrices)]] * 3
