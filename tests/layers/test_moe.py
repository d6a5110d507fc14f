from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import LLM, InputError
from jaxbatch.layers.context import Context
from jaxbatch.layers.moe import SharedAndRoutedExperts
from jaxbatch.loader.source import ModelSource
from tests.conftest import TINY_OPTIONS
from tests.loader.test_convert import convert
from tests.support.helpers import greedy, mesh, run, tokens_of
from tests.support.tiny_models import fuse_experts, read_checkpoint, write_checkpoint

GLM = {
    "hidden_size": 16,
    "moe_intermediate_size": 10,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 0.7,
}


def glm_token(block, config, x):
    def mlp(module, *expert):
        gate, up, down = (
            np.asarray(linear.weight[...])[expert]
            for linear in (module.gate_proj, module.up_proj, module.down_proj)
        )
        opened, limit = np.minimum(x @ gate, config.swiglu_limit), config.swiglu_limit
        return (opened / (1 + np.exp(-opened)) * np.clip(x @ up, -limit, limit)) @ down

    scores = 1 / (1 + np.exp(-x @ np.asarray(block.gate.weight[...])))
    ranks = scores + np.asarray(block.gate.e_score_correction_bias[...])
    groups = np.split(np.arange(len(ranks)), config.n_group)
    groups.sort(key=lambda group: -np.sort(ranks[group])[-2:].sum())
    allowed = np.concatenate(groups[: config.topk_group])
    chosen = sorted(allowed, key=lambda expert: -ranks[expert])[: config.num_experts_per_tok]
    scale = config.routed_scaling_factor / (scores[chosen].sum() if config.norm_topk_prob else 1)
    routed = sum(scale * scores[expert] * mlp(block.experts, expert) for expert in chosen)
    return routed + mlp(block.shared_experts)


@pytest.mark.parametrize("change", [{}, {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}])
def test_shared_and_routed_experts_equal_a_plain_version(change):
    rng, config = np.random.default_rng(0), SimpleNamespace(**GLM | change)
    block = jax.tree.map(
        lambda empty: jax.numpy.float32(rng.normal(0, 0.4, empty.shape)),
        SharedAndRoutedExperts(config),
    )
    x = rng.standard_normal((2, 20, 16), np.float32)
    found = jax.jit(lambda block, x: block(x, Context(None, None)))(block, x)
    expected = [[glm_token(block, config, token) for token in sequence] for sequence in x]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("change", [{"n_group": 5}, {"n_group": 12}, {"topk_group": 1}])
def test_groups_that_cannot_hold_the_choice_are_refused(change):
    with pytest.raises(InputError, match=r"n_group=.*topk_group="):
        SharedAndRoutedExperts(SimpleNamespace(**GLM | change))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok=6.*5 experts"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok=0"),
        ("mixtral", {"num_local_experts": 4}, r"block_sparse_moe.*\(5, 64\).*\(4, 64\)"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0"),
        ("qwen3_moe", {"moe_intermediate_size": 0}, "moe_intermediate_size=0"),
        ("qwen3_moe", {"mlp_only_layers": []}, "lacks model.layers.3.mlp.experts.0"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(make_llm, name, change, named):
    with pytest.raises(InputError, match=named):
        make_llm(name, hf_overrides=change)


@pytest.mark.parametrize(("name", "converted"), [("mixtral", True), ("qwen3_moe", False)])
def test_the_fused_spelling_loads_in_shards(tiny_folder, tmp_path, record, name, converted):
    config, tensors = read_checkpoint(tiny_folder(name))
    if "num_experts" in config:  # as transformers writes it
        config["num_local_experts"] = config.pop("num_experts")
    folder = write_checkpoint(tmp_path / "fused", config, fuse_experts(tensors))
    folder = convert(folder, tmp_path / "converted") if converted else folder
    llm = LLM(folder, **TINY_OPTIONS | mesh(tensor=2) | {"max_num_batched_tokens": 1})
    case = record(name)["cases"][1]
    assert tokens_of(run(llm, [case["prompt"]], greedy(32))) == [[case["greedy"]]]


def test_a_checkpoint_with_both_spellings_is_refused(tiny_folder, tmp_path):
    config, tensors = read_checkpoint(tiny_folder("qwen3_moe"))
    with pytest.raises(InputError, match="holds a weight twice"):
        LLM(write_checkpoint(tmp_path, config, tensors | fuse_experts(tensors)), **TINY_OPTIONS)


def test_dummy_experts_are_the_same_when_spread_or_converted(tiny_folder, tmp_path):
    source, options = tiny_folder("mixtral"), TINY_OPTIONS | {"max_num_batched_tokens": 1}
    spread = mesh(data=2) | {"enable_expert_parallel": True, "load_format": "dummy"}
    converted = convert(source, tmp_path, load_format="dummy")
    first, second = (
        run(llm, [[3]], greedy(8, logprobs=0))[0].outputs[0].cumulative_logprob
        for llm in (LLM(source, **options | spread), LLM(converted, **options))
    )
    assert first == pytest.approx(second, abs=1e-5)


def test_only_the_chosen_experts_count_as_active(glm_folder):
    model = ModelSource.open(str(glm_folder)).describe(jnp.dtype("float32"))
    layers, head = model.weight_counts()
    idle = 3 * 2 * 3 * 32 * 16  # layers, experts not chosen, matrices, and their shape
    assert model.active_weights() == sum(layers) + head - idle
