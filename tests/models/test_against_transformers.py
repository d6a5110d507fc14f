import jax
import numpy as np
import pytest

from jaxbatch import LLM, load_model
from tests.support.gradients import logprobs_and_checked_gradients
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
    # A user's loops of attention are the same for every family. Qwen2 has both kinds of layer.
    with quick_programs(one_loop=name != "qwen2"):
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


def assert_strays_as_bfloat16_should(llm, cases):
    # Next to no error would mean that it had run in float32.
    assert 0.1 < bfloat16_error_ratio(llm, cases) <= 1.5


@pytest.mark.parametrize(
    ("name", "budget", "layout"),
    [
        # A single token takes other products: with biases, and with experts.
        ("llama3", 1, {}),
        ("mixtral", 1, {}),
        ("qwen2", 32, mesh(2, 2)),
        # SmolLM2 stands for Llama with long chunks.
        ("qwen3_moe", 32, {}),
    ],
)
def test_bfloat16_strays_at_most_one_and_a_half_times_as_far(
    make_llm, record, name, budget, layout
):
    with quick_programs(one_loop=budget > 1):
        llm = make_llm(name, dtype="bfloat16", max_num_batched_tokens=budget, **layout)
    assert_strays_as_bfloat16_should(llm, record(name)["cases"])


@pytest.mark.optimised
@pytest.mark.usual_programs(small_bucket=32)
def test_smollm2_in_bfloat16_strays_no_further(record):
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 32, "skip_tokenizer_init": True}
    with LLM(SMOL, num_pages=32, **options) as llm:
        assert_strays_as_bfloat16_should(llm, record("smollm2")["cases"])


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3_moe"])  # every kind of layer
def test_the_module_matches_and_its_gradient_predicts_its_loss(tiny_folder, record, name):
    case = record(name)["cases"][2]
    tokens = np.array([case["prompt"] + case["greedy"]] * 2)
    picked, gradients = logprobs_and_checked_gradients(load_model(tiny_folder(name)), tokens)
    np.testing.assert_allclose(picked[1], case["logprobs"], rtol=0, atol=1e-3)
    assert all(np.abs(gradient).max() > 0 for gradient in jax.tree.leaves(gradients))
