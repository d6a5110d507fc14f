import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import LLM
from jaxbatch.loader.source import ModelSource
from tests.support.helpers import bfloat16_error_ratio, chosen, greedy, mesh, prompt_logprobs, run
from tests.support.quick import quick_programs
from tests.support.tiny_models import CONFIGS, SMOL


def assert_matches(llm, cases, tolerance=1e-4):
    params = greedy(len(cases[0]["greedy"]), logprobs=0, prompt_logprobs=0)
    for case, result in zip(cases, run(llm, [case["prompt"] for case in cases], params)):
        (output,) = result.outputs
        assert output.token_ids == case["greedy"]
        logprobs = prompt_logprobs(result) + chosen(output.token_ids, output.logprobs)
        error = np.abs(np.subtract(logprobs, case["logprobs"])).max()
        print(f"largest logprob error {error:.1e}")
        assert error < tolerance


@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_float32_tokens_and_logprobs(make_llm, record, name):
    with quick_programs(one_loop=False):
        assert_matches(make_llm(name), record(name)["cases"])


def test_unrolled_layers_of_two_kinds(make_llm, record):
    llm = make_llm("qwen2", unroll_layers=True, max_num_batched_tokens=4)
    assert_matches(llm, record("qwen2")["cases"])


def test_smollm2_float32_tokens_and_logprobs(smol, record):
    assert_matches(smol, record("smollm2")["cases"], tolerance=1e-3)


def test_smollm2_chat_template(smol, record):
    expected = record("smollm2")
    chats = [[{"role": "user", "content": question}] for question in expected["questions"]]
    results = smol.chat(chats, greedy(1), use_tqdm=False)
    assert [r.prompt_token_ids for r in results] == [case["prompt"] for case in expected["cases"]]


@pytest.mark.parametrize(
    ("name", "budget", "layout"),
    [
        *((name, budget, {}) for name in CONFIGS for budget in (1, 32)),
        *(
            pytest.param("smollm2", *case, marks=pytest.mark.optimised)
            for case in [(1, {}), (32, {}), (32, mesh(2, 3))]
        ),
    ],
)
def test_bfloat16_strays_at_most_one_and_a_half_times_as_far(
    make_llm, record, name, budget, layout
):
    options = {"dtype": "bfloat16", "max_num_batched_tokens": budget} | layout
    cases = record(name)["cases"]
    if name == "smollm2":
        llm = LLM(SMOL, num_pages=32, **options)
        cases = cases[:2] if budget == 1 else cases  # a token at a time is slow
    else:
        with quick_programs(one_loop=False):
            llm = make_llm(name, **options)
    # Next to no error would mean that it had run in float32.
    assert 0.1 < bfloat16_error_ratio(llm, cases) <= 1.5


@pytest.mark.parametrize("name", CONFIGS)
def test_plain_attention_matches_and_is_differentiable(tiny_folder, record, name):
    model = ModelSource.open(str(tiny_folder(name))).load(jnp.dtype("float32"))
    case = record(name)["cases"][2]
    tokens = jnp.array([case["prompt"] + case["greedy"]] * 2)

    def loss(model):
        logprobs = jax.nn.log_softmax(model(tokens)[:, :-1])
        picked = jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=2)[..., 0]
        return -picked.mean(), picked

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (before, picked), gradients = step(model)
    np.testing.assert_allclose(picked[1], case["logprobs"], rtol=0, atol=1e-3)
    assert all(np.abs(gradient).max() > 0 for gradient in jax.tree.leaves(gradients))
    (after, _), _ = step(jax.tree.map(lambda w, g: w - 0.01 * g, model, gradients))
    assert after < before
