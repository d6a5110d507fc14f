"""A hybrid model under every feature of the engine, against the model without a cache."""

from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import LLM, BeamSearchParams, InputError, SamplingParams, load_model
from jaxbatch.layers.context import Context
from jaxbatch.loader.source import ModelSource
from tests.conftest import TINY_OPTIONS
from tests.engine.test_in_flight import answers, check_layout
from tests.spec_decode.oracle import Oracle, fixed
from tests.support import tiny_glm
from tests.support.helpers import chosen, greedy, ids, mesh, run, tokens_of
from tests.support.tiny_models import random_prompt, write_trained
from tests.support.traffic import PARAMS, PROMPTS, SHARED, assert_same

LENGTH = 80  # of the plain model's one program
OPTIONS = TINY_OPTIONS | {"page_size": 8, "max_num_batched_tokens": 16}
ON_A_MESH = mesh(2, 1, 2) | {"enable_expert_parallel": True}


@pytest.fixture(scope="module")
def make_glm(hybrid_folder):
    return lambda **options: LLM(hybrid_folder, **OPTIONS | options)


@pytest.fixture(scope="module")
def model(hybrid_folder):
    return ModelSource.open(str(hybrid_folder)).load(jnp.dtype("float32"))


def context_of(model):
    return Context.plain(model.ends.rope, LENGTH)


@jax.jit
def plain(model, tokens):
    """The normalised output of the last layer, and the logprobs."""
    x = model.ends.enter(model.ends.embed(tokens))
    for layer in model.layers:
        x = layer(x, context_of(model))
    return model.ends.leave(x), jax.nn.log_softmax(model.ends.logits(x))


@jax.jit
def plain_prediction(model, following, hidden):
    out = model.predictor(model.ends.embed(following), hidden, context_of(model))
    return out, jax.nn.softmax(model.ends.head(out))


def assert_plain(model, prompt, tokens, entries):
    logprobs = np.asarray(plain(model, np.resize(prompt + tokens, LENGTH))[1])
    expected = logprobs[np.arange(len(tokens)) + len(prompt) - 1, tokens]
    np.testing.assert_allclose(chosen(tokens, entries), expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def glm(make_glm):
    return make_glm()


@pytest.fixture(scope="module")
def alone(glm, model):
    results = [run(glm, [prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]
    for prompt, result in zip(PROMPTS, results):
        for output in result.outputs:
            assert_plain(model, prompt, output.token_ids, output.logprobs)
    return results


def test_a_prefix_is_reused_through_a_snapshot(glm, alone, model):
    assert_same(run(glm, PROMPTS, PARAMS), alone)
    hits = []
    for seed in (1, 2, 3, 3):
        prompt, before = [7, *SHARED, *random_prompt(10, seed)], glm.stats()["prefix_hit_tokens"]
        (output,) = run(glm, [prompt], greedy(4, logprobs=0))[0].outputs
        assert_plain(model, prompt, output.token_ids, output.logprobs)
        hits.append(glm.stats()["prefix_hit_tokens"] - before)
    assert hits == [0, 0, 24, 32]


@pytest.mark.parametrize(("host_pages", "counter"), [(0, "preemptions"), (100, "fetched_bytes")])
def test_when_pages_run_out(make_glm, alone, short_time_slices, host_pages, counter):
    drafts = fixed(method="mtp", num_speculative_tokens=2)
    llm = make_glm(num_pages=14, num_host_pages=host_pages, **drafts)
    assert_same(run(llm, PROMPTS * 2, PARAMS * 2), alone * 2)
    assert llm.stats()[counter] > 0
    assert llm.stats()["pages_in_use"] == 0


def test_each_beam_has_the_state_of_its_own_tokens(glm, model):
    params = BeamSearchParams(beam_width=4, max_tokens=14, ignore_eos=True)
    (search,) = glm.beam_search(ids(PROMPTS[1]), params)
    assert len({tuple(beam.tokens) for beam in search.sequences}) == 4
    for beam in search.sequences:
        assert_plain(model, PROMPTS[1], beam.tokens[8:], beam.logprobs)


def assert_predicted(model, tokens, predicted):
    """Each draft comes from the one before, and from the predictor's own output."""
    hidden, following = np.array(plain(model, np.resize(tokens, LENGTH))[0]), tokens[1:]
    for token in predicted:
        out, chances = map(
            np.asarray, plain_prediction(model, np.resize(following, LENGTH), hidden)
        )
        tip = len(following) - 1
        assert token == chances[tip].argmax()
        hidden[tip + 1], following = out[tip], [*following, token]


class Listener(Oracle):
    """Its own drafts are verified, and it keeps those of the predictor."""

    predicts = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.heard = []

    def propose(self, wanted):
        for sequence, _ in wanted:
            length, predicted = sequence.predicted
            self.heard.append((list(sequence.tokens), predicted * (length == len(sequence.tokens))))
        return super().propose(wanted)


def check_predictor(llm, glm, model, prompt, depth):
    params = greedy(32, seed=0, logprobs=0)
    expected, turns = run(glm, [prompt], params), cycle([depth, 0, depth // 2, 1])
    oracle = Listener(expected, [params], lambda tree: min(next(turns), len(tree))).install(llm)
    assert_same(run(llm, [prompt], params), expected)
    gained = np.diff([len(tokens) for tokens, _ in oracle.heard])
    assert {0, depth // 2, depth} <= set(gained - 1)
    for tokens, predicted in oracle.heard:
        assert predicted
        assert_predicted(model, tokens, predicted)
    assert max(len(predicted) for _, predicted in oracle.heard) == depth


@pytest.mark.parametrize(("depth", "layout"), [(2, {}), (6, ON_A_MESH)], ids=["alone", "mesh"])
def test_drafts_leave_no_trace_in_the_model_or_its_predictor(make_glm, glm, model, depth, layout):
    llm = make_glm(**fixed(method="mtp", num_speculative_tokens=depth), **layout)
    for _ in range(2):  # the second time from a snapshot
        check_predictor(llm, glm, model, random_prompt(21), depth)
    assert llm.stats()["prefix_hit_tokens"] == 16


def test_replicas_with_spread_experts_draft_for_many_requests(make_glm, glm):
    prompts = [random_prompt(3 + seed % 7, seed) for seed in range(12)]
    # Among three tokens, even a random predictor is often right.
    few = {"max_tokens": 16, "logit_bias": dict.fromkeys([5, 6, 7], 9), "logprobs": 0}
    params = [SamplingParams(temperature=s % 2 * 3, seed=s, **few) for s in range(12)]
    llm = make_glm(**fixed(method="mtp", num_speculative_tokens=6), **ON_A_MESH)
    assert_same(run(llm, prompts, params), run(glm, prompts, params))
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["draft_tokens"]


@pytest.mark.parametrize("role", ["prefill_workers", "workers"])
def test_all_state_crosses_a_link(make_glm, glm, model, hybrid_folder, workers, role):
    """Prompts end at every offset within a pool, and samples fork from what has arrived."""
    options = fixed(method="mtp", num_speculative_tokens=2) | {"max_num_seqs": 2}
    options |= {role: [workers.in_thread(model=hybrid_folder).address]}
    if role == "workers":  # the first host keeps no pages
        options |= {"layers_per_host": [2, 3], "num_pages": None}
    prompts, params = [random_prompt(n) for n in range(32, 37)], PARAMS[5]
    with make_glm(**options) as llm:
        assert tokens_of(run(llm, prompts, params)) == tokens_of(run(glm, prompts, params))
        assert llm.stats()["handed_off_tokens"] == (170 if role == "prefill_workers" else 0)
        params = greedy(8, seed=0)
        expected = run(glm, [prompt := random_prompt(22)], params)
        oracle = Listener(expected, [params], len).install(llm)
        assert tokens_of(run(llm, [prompt], params)) == tokens_of(expected)
    tokens, predicted = oracle.heard[-1]
    assert predicted
    assert_predicted(model, tokens, predicted)


def test_adaptive_drafting_compiles_nothing_after_warmup(make_glm, alone):
    """The policy is made to pause and resume, whatever the clock says."""
    llm = make_glm(speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    llm.warmup()
    warm = llm.stats()["compilations"]
    speculator, sizes = llm._engine.loop.core.speculator, cycle([0, 0, 1, 1, 2, 2])
    own = speculator.size
    speculator.size = lambda *arguments: max(own(*arguments), next(sizes))
    assert_same(run(llm, PROMPTS, PARAMS), alone)
    assert llm.stats()["draft_tokens"] > 0
    assert llm.stats()["compilations"] == warm


@pytest.fixture(scope="module")
def trained(hybrid_folder, tmp_path_factory):
    return write_trained(hybrid_folder, tmp_path_factory.mktemp("trained"))


def test_an_update_drops_the_snapshots_and_needs_a_predictor(make_glm, trained):
    llm = make_glm(**fixed(method="mtp", num_speculative_tokens=2))
    for _ in range(3):
        answers(llm)
    assert llm.stats()["prefix_hit_tokens"] > 0
    llm.update_weights(trained)
    assert_same(answers(llm), expected := answers(LLM(trained, **OPTIONS)))
    llm.sleep(level=2)
    llm.wake_up()
    assert_same(answers(llm), expected)
    (module := load_model(trained)).predictor = None
    with pytest.raises(InputError, match="prediction layer"):
        llm.update_weights(module)


def test_updates_in_flight_while_it_drafts(make_glm, glm, hybrid_folder, trained):
    llm, fresh = make_glm(**fixed(method="mtp", num_speculative_tokens=2)), LLM(trained, **OPTIONS)
    stats = check_layout(llm, hybrid_folder, trained, answers(glm), fresh, steps=(2, 6, 4))
    assert stats["draft_tokens"]


def test_what_recurrent_state_cannot_do_is_refused(make_glm, make_llm, hybrid_folder, tmp_path):
    with pytest.raises(InputError, match="only a chain"):
        make_glm(**fixed(tree=[2, 1]))
    with pytest.raises(InputError, match=r"method='mtp' needs.*has none"):
        make_llm(**fixed(method="mtp"))
    with pytest.raises(InputError, match=r"method='mtp' needs.*has none"):
        LLM(tiny_glm.write_model(tmp_path, predictor=False), **OPTIONS | fixed(method="mtp"))
    with pytest.raises(InputError, match=r"draft model.*recurrent layers"):
        make_llm(speculative_config={"model": hybrid_folder})
    with pytest.raises(InputError, match=r"draft model.*recurrent layers"):
        make_llm(speculative_config={"model": hybrid_folder, "tree": [2, 1]})
