"""Structured output. A random model knows no format, so only the masks can keep it to one."""

import json
import re

import numpy as np
import pytest

from jaxbatch import InputError, SamplingParams
from jaxbatch.engine.structured_output.masks import Constraint
from tests.spec_decode.oracle import Oracle, fixed
from tests.support import tiny_models
from tests.support.helpers import greedy, ids, mesh, run, tokens_of
from tests.support.tiny_models import random_prompt
from tests.support.traffic import assert_same

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "sizes": {"type": "array", "items": {"enum": [1, 10, None]}, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
PATTERN, CHOICES = r"[a-t]{8,20}-\d{3}", ["no", "not so", 'a "b" | c\\', "start"]
STRUCTURES = [{"json": SCHEMA}, {"regex": PATTERN}, {"choice": CHOICES}, None]
PROMPTS = [random_prompt(9 + seed, seed) for seed in range(8)]
PARAMS = [
    SamplingParams(
        structured_outputs=STRUCTURES[seed % 4], seed=seed, max_tokens=60, logprobs=0, **options
    )
    for seed, options in enumerate(
        [
            {"n": 2},
            {"temperature": 0, "repetition_penalty": 1.5},
            {"n": 2, "min_tokens": 30},
            {},
            {"top_p": 0.8, "frequency_penalty": 0.5},
            {"top_k": 3, "n": 2},
            {"temperature": 0},
            {"temperature": 0},
        ]
    )
]


@pytest.fixture(scope="module")
def alone(spelt):
    return [run(spelt, [prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]


def test_every_sample_has_its_structure_and_ends_there(alone):
    as_json, matched, chosen = ([o for r in alone[i::4] for o in r.outputs] for i in range(3))
    assert {output.finish_reason for output in as_json + matched + chosen} == {"stop"}
    for value in (json.loads(output.text) for output in as_json):
        assert list(value) == ["name", "sizes"]
        assert len(value["name"]) <= 5
        assert len(value["sizes"]) <= 3
        assert set(value["sizes"]) <= {1, 10, None}
    assert all(re.fullmatch(PATTERN, output.text) for output in matched)
    assert {output.text for output in chosen} <= set(CHOICES)


def test_a_batch_changes_nothing_and_compiles_nothing(spelt, alone):
    spelt.warmup()
    before = spelt.stats()["compilations"]
    assert_same(run(spelt, PROMPTS, PARAMS), alone)
    assert spelt.stats()["compilations"] == before


def test_the_allowed_tokens_keep_their_proportions(make_spelt, spelt):
    digits = spelt.get_tokenizer().convert_tokens_to_ids(list("23456"))
    llm = make_spelt(logprobs_mode="processed_logprobs", max_logprobs=tiny_models.VOCAB)
    free, held = (
        run(llm, PROMPTS[:1], SamplingParams(logprobs=211, max_tokens=1, structured_outputs=s))[0]
        .outputs[0]
        .logprobs[0]
        for s in (None, {"regex": "[2-6]"})
    )
    assert sorted(held) == digits
    weights = np.exp([free[token].logprob for token in digits])
    found = np.exp([held[token].logprob for token in digits])
    np.testing.assert_allclose(found, weights / weights.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [mesh(1, 2, 2), {"num_pages": 35, "max_num_batched_tokens": 32, "max_num_seqs": 12}],
    ids=["mesh", "preempted"],
)
def test_trees_of_drafts_change_nothing(make_spelt, alone, options):
    llm = make_spelt(**options, **fixed(tree=[2, 1, 1]))
    Oracle(alone, PARAMS).install(llm)
    assert_same(run(llm, PROMPTS, PARAMS), alone)
    stats = llm.stats()
    assert 0 < stats["accepted_tokens"] < stats["draft_tokens"]
    assert (stats["preemptions"] > 0) == ("num_pages" in options)


@pytest.mark.parametrize("role", ["workers", "prefill_workers"])
def test_links_change_nothing(make_spelt, spelt_folder, workers, alone, role):
    address = workers.in_thread(model=spelt_folder).address
    with make_spelt(**{role: [address]}, **fixed(num_speculative_tokens=3)) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), alone)


def test_a_real_tokenizer_spells_any_character(smol):
    params = SamplingParams(max_tokens=20, n=3, structured_outputs={"choice": ["naïve 🙂", "東京"]})
    (result,) = smol.generate("Say it:", params, use_tqdm=False)
    assert {output.text for output in result.outputs} <= {"naïve 🙂", "東京"}


def test_a_structure_may_spell_added_and_special_tokens(make_spelt, tmp_path):
    from tokenizers import Tokenizer

    folder = tiny_models.write_tokenizer(tiny_models.write_model(tmp_path, "llama", vocab_size=220))
    (tokenizer := Tokenizer.from_file(file := str(folder / "tokenizer.json"))).add_tokens(
        ["<think>"]
    )
    tokenizer.save(file)
    llm = make_spelt(folder)
    for structure, text in [
        ({"choice": ["<think>a</s>b"]}, "<think>a</s>b"),
        ({"regex": "(?s).*"}, None),
    ]:
        params = SamplingParams(structured_outputs=structure, logit_bias={0: 100, 215: 100})
        (output,) = run(llm, [[3]], params)[0].outputs
        assert not {0, 215} & set(output.token_ids)  # a special token, and padding
        assert text in (None, output.text)


@pytest.mark.parametrize(
    ("structure", "reason"),
    [
        ({}, "give one of"),
        ({"regex": "a", "choice": ["a"]}, "give one of"),
        ({"choice": []}, "give one of"),
        ({"json": "{"}, "only JSON"),
        ({"json": {"const": object()}}, "only JSON"),
        ({"regex": "a" * (1 << 20)}, "over the limit"),
        ({"regex": "(a"}, "cannot be followed"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"not": {"type": "array"}}}, "not"),
        ({"grammar": "start: missing"}, "missing"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
    ],
)
def test_a_bad_structure_is_refused_at_once(spelt, structure, reason):
    with pytest.raises(InputError, match=reason):
        spelt.submit("a", SamplingParams(structured_outputs=structure))


def test_a_structure_needs_a_tokenizer_and_eos(llm):
    with pytest.raises(InputError, match="need a tokenizer"):
        llm.submit(ids([3]), SamplingParams(structured_outputs={"regex": "a"}))
    with pytest.raises(InputError, match="drop ignore_eos"):
        greedy(3, structured_outputs={"regex": "a"})


def test_a_matcher_that_fails_midway_ends_its_request_alone(spelt, alone, monkeypatch):
    query = Constraint.query

    def failing(constraint, index, output, chunk):
        return query(constraint, index, [*output, 0] if len(output) == 3 else output, chunk)

    monkeypatch.setattr(Constraint, "query", failing)
    bad, good = (spelt.submit(ids(PROMPTS[i]), PARAMS[i]) for i in (0, 3))
    with pytest.raises(InputError, match="cannot be followed"):
        bad.result()
    assert tokens_of([good.result()]) == tokens_of(alone[3:4])
    assert spelt.stats()["pages_in_use"] == 0
