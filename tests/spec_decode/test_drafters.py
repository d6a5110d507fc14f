import json
import shutil

import jax
import pytest

from jaxbatch import LLM, InputError
from jaxbatch.config import SpeculativeConfig
from jaxbatch.kernels.reference.attention import GpuXlaAttention
from jaxbatch.loader.folder import ModelFolder
from jaxbatch.runner.platforms import CpuPlatform
from jaxbatch.scheduler.sequence import Sequence
from jaxbatch.spec_decode.ngram import NgramDrafter
from jaxbatch.trees import full_tree
from tests.conftest import TINY_OPTIONS
from tests.spec_decode.oracle import fixed
from tests.support.helpers import greedy, mesh, run
from tests.support.quick import SMOL_BUCKET
from tests.support.tiny_models import SMOL, random_prompt, write_model
from tests.support.traffic import PARAMS, PROMPTS, assert_same

SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 16}


@pytest.mark.parametrize(
    ("tokens", "widths", "limits", "tree", "drafts"),
    [
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [1, 1, 1], (1, 4), (0, 1, 2), (3, 4, 9)),  # the longest
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [1], (1, 1), (0,), (5,)),  # the latest
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [2, 2], (1, 4), (0, 0, 1, 2), (3, 5, 4, 1)),
        ([7, 8, 7], [1] * 4, (1, 4), (0, 1, 2, 3), (8, 7, 8, 7)),  # past the end
        ([7, 8, 7], [1], (2, 4), (), ()),
        ([7], [1], (1, 4), (), ()),
        ([0xD800, 2**21, 0xD800], [1], (1, 4), (0,), (2**21,)),
    ],
)
def test_ngram_drafts_what_followed_before(tokens, widths, limits, tree, drafts):
    drafter, sequence = NgramDrafter(*limits), Sequence(None, 0, [])
    for token in tokens:
        sequence.tokens.append(token)
        (proposal,) = drafter.propose([(sequence, full_tree(widths))])
    assert proposal == (tree, drafts)


@pytest.mark.parametrize(
    "layout",
    [
        {"num_pages": 24, "max_num_seqs": 6},
        {"num_pages": 24, "max_num_seqs": 6, "num_host_pages": 200},
        mesh(2, 1, 2),
    ],
    ids=str,
)
def test_a_model_that_drafts_for_itself_is_always_right(
    make_llm, llm, tiny_folder, short_time_slices, layout
):
    """So its pages are right after any fork, hit, preemption or turn, and it has the same noise."""
    own = fixed(method="draft_model", model=tiny_folder("llama"), num_speculative_tokens=3)
    params = [
        p.model_copy(update={"n": min(p.n, 2)})
        for p in PARAMS
        if not (p.frequency_penalty or p.logit_bias or p.min_tokens or p.repetition_penalty != 1)
    ] * 2
    prompts = (PROMPTS * 2)[3:][: len(params)]
    drafted = make_llm(**own | SMALL | layout)
    assert_same(run(drafted, prompts, params), run(llm, prompts, params))
    assert drafted.stats()["accepted_tokens"] == drafted.stats()["draft_tokens"] > 100
    assert_same(run(drafted, PROMPTS, PARAMS), run(llm, PROMPTS, PARAMS))  # it sees no penalties
    assert drafted.stats()["accepted_tokens"] < drafted.stats()["draft_tokens"]
    if "num_pages" in layout:
        assert drafted.stats()["fetched_bytes" if "num_host_pages" in layout else "preemptions"] > 0


def test_a_draft_models_tree_holds_its_likeliest_tokens(make_llm, llm, tiny_folder):
    drafted = make_llm(
        **fixed(method="draft_model", model=tiny_folder("llama"), tree=[2, 2, 1]) | SMALL
    )
    drafter, seen = drafted._engine.loop.core.speculator.drafter, []
    propose = drafter.propose

    def watch(wanted):
        seen.extend(zip([list(p.tokens) for p, _ in wanted], proposals := propose(wanted)))
        return proposals

    drafter.propose = watch
    run(drafted, [random_prompt(40), random_prompt(3)], [greedy(24), greedy(12)])
    assert max(len(proposal.tree) for _, proposal in seen) == 10
    for tokens, (tree, drafts) in seen:
        contexts = [tokens]
        for index, (parent, draft) in enumerate(zip(tree, drafts)):
            (result,) = run(llm, [contexts[parent]], greedy(1, logprobs=2))
            assert result.outputs[0].logprobs[0][draft].rank == 1 + tree[:index].count(parent)
            contexts.append([*contexts[parent], draft])


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_nothing_is_traced_or_compiled_after_warmup(
    make_llm, llm, tiny_folder, monkeypatch, method
):
    expected, events = run(llm, PROMPTS, PARAMS), []
    model = tiny_folder("mistral") if method == "draft_model" else None
    if model:
        monkeypatch.setattr(CpuPlatform, "attention", lambda *args: GpuXlaAttention())
    options = {"method": method, "model": model, "tree": [2, 1], "adaptive": False}
    fresh = make_llm(speculative_config=options, max_num_seqs=3)

    def listen(event, duration, **details):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fresh.warmup()
        before, compilations = len(events), fresh.stats()["compilations"]
        assert_same(run(fresh, PROMPTS, PARAMS), expected)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(events) == before > 0
    assert fresh.stats()["compilations"] == compilations
    assert fresh.stats()["draft_tokens"] > 0


@pytest.mark.usual_programs(small_bucket=SMOL_BUCKET)
def test_a_stop_string_among_accepted_drafts_ends_text_ids_and_logprobs_together(smol):
    prompt = "one two three four five six seven eight. one two three four five six seven eight. one"
    params = greedy(20, stop="ur fi", logprobs=0)
    options = {"dtype": "float32", "max_num_batched_tokens": 48, "num_pages": 64}
    with LLM(SMOL, **options | fixed(num_speculative_tokens=7)) as llm:
        results = llm.generate(prompt, params, use_tqdm=False)
        assert "".join(delta.text for delta in llm.stream(prompt, params)) == " two three fo"
        assert llm.stats()["accepted_tokens"] >= 2 * 7  # the stop is found a step late
    assert_same(results, smol.generate(prompt, params, use_tqdm=False))


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path):
    source = ModelFolder.open(SMOL).path
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(source / name, tmp_path)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"another tokenizer.*is 'b' to it, and 'a' to the model"):
        LLM(SMOL, speculative_config={"model": tmp_path})


def test_without_tokenizers_the_sizes_must_agree(tiny_folder, tmp_path):
    options = {"model": write_model(tmp_path, "llama", vocab_size=200)}
    with pytest.raises(InputError, match=r"another tokenizer.*200 tokens, and the model 211"):
        LLM(tiny_folder("llama"), speculative_config=options, **TINY_OPTIONS)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "method is required"),
        ({"method": "eagle"}, "should be 'ngram'"),
        ({"method": "draft_model"}, "give a model"),
        ({"method": "ngram", "model": "x"}, "give a model"),
        ({"method": "ngram", "tree": [2], "num_speculative_tokens": 2}, "not both"),
        ({"method": "ngram", "tree": [4, 4, 4]}, "at most 31 nodes"),
        ({"method": "ngram", "tree": [10**9] * 10**4}, "at most 31 nodes"),
        ({"method": "ngram", "tree": [2, 0]}, "tree.1=0"),
        ({"method": "ngram", "num_speculative_tokens": 32}, "less than or equal to 31"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "exceeds"),
        ({"method": "ngram", "adaptiv": False}, "did you mean 'adaptive'"),
        ("ngram", "dictionary"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_config_is_refused(options, reason):
    with pytest.raises(InputError, match=f"speculative_config.*{reason}"):
        LLM("never/opened", speculative_config=options)


def test_a_tree_gives_the_children_of_each_node():
    assert len(SpeculativeConfig(method="ngram", tree=[3, 2, 1]).full_tree) == 3 + 6 + 6
