"""Plans that stand for several steps give what a plan for each step gives."""

import pytest

from jaxbatch import LLM, SamplingParams
from jaxbatch.distributed.protocol import PlanStream
from jaxbatch.records import num_repeats
from jaxbatch.runner.model_runner import ModelRunner
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import eager_repeats, greedy, ids, mesh, run, tokens_of
from tests.support.tiny_models import random_prompt
from tests.support.traffic import PARAMS, PROMPTS, assert_same

ROOMY = {"max_num_batched_tokens": 16}  # a full step is never repeated


@pytest.fixture
def launched(monkeypatch):
    steps, launch = [], ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", lambda *a: steps.append(a[1]) or launch(*a))
    return steps


@pytest.mark.parametrize("options", [{}, {"num_pages": 28}, mesh(tensor=2, data=2)], ids=str)
def test_every_option_gives_the_same_tokens_and_logprobs(make_deep, deep_alone, launched, options):
    with eager_repeats(), make_deep(**ROOMY | options) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), deep_alone)
        assert llm.stats()["pages_in_use"] == 0
    assert sum(num_repeats(plans) > 1 for plans in launched) >= 3
    assert any(len(set(plan.repeats)) > 1 for plans in launched for plan in plans)


def test_slots_follow_the_repeats(glm_folder, launched):
    with LLM(glm_folder, **TINY_OPTIONS | ROOMY | {"enable_prefix_caching": False}) as llm:
        expected = run(llm, PROMPTS[:4], PARAMS[:4])
        assert not any(map(num_repeats, launched))
        with eager_repeats():
            assert_same(run(llm, PROMPTS[:4], PARAMS[:4]), expected)
    assert max(map(num_repeats, launched)) > 1


def test_min_tokens_ends_within_a_plan_and_tokens_after_a_stop_are_dropped(llm, launched):
    prompts = [random_prompt(3, seed) for seed in range(6)]
    params = [
        greedy(30, min_tokens=9 + i, stop_token_ids=[5], logit_bias={5: 100}) for i in range(6)
    ]
    before = llm.stats()["generated_tokens"]
    with eager_repeats():
        outputs = [tokens for (tokens,) in tokens_of(run(llm, prompts, params))]
    assert [(len(own), own.index(5)) for own in outputs] == [(10 + i, 9 + i) for i in range(6)]
    assert llm.stats()["generated_tokens"] - before == sum(map(len, outputs))
    assert max(map(num_repeats, launched)) > 1


def test_an_abort_amid_repeats_keeps_the_tokens_so_far_and_spares_a_stream(llm, monkeypatch):
    prompts, launch, victims = [random_prompt(3, seed) for seed in range(4)], ModelRunner.launch, []
    expected = [tokens for (tokens,) in tokens_of(run(llm, prompts, greedy(40)))]

    def launch_and_abort(runner, plans):
        if num_repeats(plans) > 1 and victims:
            victims.pop().abort()
        return launch(runner, plans)

    monkeypatch.setattr(ModelRunner, "launch", launch_and_abort)
    with eager_repeats():
        llm._engine.loop.hold()
        aborted, streamed, *others = [llm.submit(ids(prompt), greedy(40)) for prompt in prompts]
        victims.append(aborted)
        llm._engine.loop.release()
        assert [token for delta in streamed for token in delta.token_ids] == expected[1]
        assert [other.result().outputs[0].token_ids for other in others] == expected[2:]
    (output,) = aborted.result().outputs
    assert output.finish_reason == "abort"
    assert 0 < len(output.token_ids) < 20
    assert output.token_ids == expected[0][: len(output.token_ids)]
    assert llm.stats()["pages_in_use"] == 0


def test_a_crowd_repeats_by_default_compiles_nothing_and_counts_every_step(make_llm, launched):
    prompts = [random_prompt(1, seed) for seed in range(32)]
    params = [SamplingParams(max_tokens=40 + i % 3, seed=i, ignore_eos=True) for i in range(32)]
    with make_llm(max_num_seqs=32, max_num_batched_tokens=33, num_pages=400) as llm:
        llm.warmup()
        before, results = llm.stats(), run(llm, prompts, params)
        stats, repeated = llm.stats(), [plans for plans in launched if num_repeats(plans)]
        assert tokens_of(results[:16]) == tokens_of(run(llm, prompts[:16], params[:16]))
    assert stats["compilations"] == before["compilations"]
    assert (stats["steps"], stats["scheduled_tokens"]) == (42, sum(p.max_tokens for p in params))
    (sent,) = PlanStream().read(PlanStream().write(repeated[-1], []), [])
    assert sent.repeats == repeated[-1][0].repeats
