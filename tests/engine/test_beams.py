import numpy as np
import pytest

from jaxbatch import BeamSearchParams, InputError, SamplingParams
from tests.support.helpers import greedy, ids, mesh, run
from tests.support.tiny_models import MANY_EOS
from tests.support.traffic import PARAMS, PROMPTS, assert_same

TIGHT = {"num_pages": 23, "max_num_seqs": 16, "enable_prefix_caching": False}


def assert_recorded(llm, cases):
    for params in {str(case["params"]): case["params"] for case in cases}.values():
        same = [case for case in cases if case["params"] == params]
        outputs = llm.beam_search(
            [ids(case["prompt"]) for case in same], BeamSearchParams(**params)
        )
        for case, output in zip(same, outputs, strict=True):
            assert [s.tokens for s in output.sequences] == [
                case["prompt"] + b for b in case["beams"]
            ]
            scores = [
                s.cum_logprob / len(s.logprobs) ** params["length_penalty"]
                for s in output.sequences
            ]
            np.testing.assert_allclose(scores, case["scores"], rtol=1e-4, atol=1e-4)


def test_beams_equal_transformers_on_smollm2(smol, record):
    assert_recorded(smol, record("beams")["smollm2"][::4])  # each prompt, and each kind of search
    (output,) = smol.beam_search(
        "The capital of France", BeamSearchParams(beam_width=2, max_tokens=2)
    )
    best = output.sequences[0]
    assert (best.text, best.finish_reason) == ("The capital of France is Paris", "length")


@pytest.mark.parametrize(
    ("layout", "counter"),
    [
        ({"speculative_config": {"method": "ngram"}}, "steps"),
        (TIGHT, "preemptions"),
        (TIGHT | {"num_host_pages": 400}, "fetched_bytes"),
        (mesh(2, 2, 2) | {"max_num_batched_tokens": 2}, "steps"),
    ],
    ids=str,
)
def test_beams_that_end_at_many_lengths_on_any_layout(
    make_deep, record, short_time_slices, layout, counter
):
    llm = make_deep(hf_overrides=MANY_EOS, **layout)
    assert_recorded(llm, record("beams")["tiny"] * (1 if counter == "steps" else 3))
    assert llm.stats()[counter] > 0
    assert llm.stats()["pages_in_use"] == 0


def test_beams_over_a_link(make_deep, record, workers):
    with make_deep(hf_overrides=MANY_EOS, workers=[workers.in_thread().address]) as llm:
        assert_recorded(llm, record("beams")["tiny"])


def test_one_beam_is_greedy_and_leaves_other_requests_alone(llm):
    expected, handles = run(llm, PROMPTS, PARAMS), map(llm.submit, map(ids, PROMPTS), PARAMS)
    handles, params = list(handles), BeamSearchParams(beam_width=1, max_tokens=9, ignore_eos=True)
    (beam,) = llm.beam_search(ids(PROMPTS[1]), params)[0].sequences
    assert beam.tokens[8:] == run(llm, PROMPTS[1:2], greedy(9))[0].outputs[0].token_ids
    assert_same([handle.result() for handle in handles], expected)


@pytest.mark.parametrize(
    ("layout", "options", "reason"),
    [
        ({}, {"beam_width": 0}, "beam_width=0"),
        ({}, {"beam_width": 9}, "beam_width=9 exceeds max_num_seqs=8"),
        ({"max_logprobs": 4}, {"beam_width": 4}, "5 likeliest.*raise max_logprobs"),
        ({"num_pages": 3}, {"beam_width": 4}, "needs 4 pages.*pool has 3"),
        ({}, {"beam_width": 2, "temperature": 0.5}, "temperature=0.5"),
    ],
)
def test_a_search_that_cannot_run_is_refused(make_llm, layout, options, reason):
    with pytest.raises(InputError, match=reason):
        make_llm(**layout).beam_search(ids([3]), BeamSearchParams(max_tokens=4, **options))


def test_sampling_parameters_are_no_search(llm):
    with pytest.raises(InputError, match="expected BeamSearchParams"):
        llm.beam_search(ids([3]), SamplingParams())
