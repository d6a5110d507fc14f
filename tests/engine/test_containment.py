"""What goes wrong with one request ends that request alone."""

import os
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, reduce

import numpy as np
import psutil
import pytest

from jaxbatch import LLM, EngineError, InputError, SamplingParams
from jaxbatch.engine.output.detokenizer import Detokenizer
from jaxbatch.engine.structured_output import grammars, sandbox
from jaxbatch.engine.structured_output.grammars import Grammars
from jaxbatch.engine.structured_output.masks import Constraint
from jaxbatch.errors import Busy
from tests.conftest import TINY_OPTIONS
from tests.support import tiny_models
from tests.support.caps import HUGE_STRUCTURES, capped
from tests.support.helpers import greedy, ids, run, tokens_of
from tests.support.servers import eventually

PATTERN = "[a-z]{30}"
GOOD = SamplingParams(structured_outputs={"regex": PATTERN}, max_tokens=40, seed=1)


def grammar_processes(llm):
    parent = llm._engine.checker.constraints.grammars._parent
    return psutil.Process(parent.process.pid).children()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def make_spelt(make_fake):
    return partial(make_fake, skip_tokenizer_init=False)


@pytest.fixture(scope="module")
def spelt(make_spelt):
    return make_spelt()


@pytest.fixture(scope="module")
def good(spelt):
    return tokens_of(run(spelt, [[3]], GOOD))


@pytest.mark.parametrize("padding", [1, 128])
def test_a_grammar_works_with_more_embeddings_than_tokens(tmp_path, padding):
    folder = tiny_models.write_model(tmp_path, "llama", vocab_size=tiny_models.VOCAB + padding)
    options = TINY_OPTIONS | {"skip_tokenizer_init": False}
    with LLM(tiny_models.write_tokenizer(folder), **options) as llm:
        assert re.fullmatch(PATTERN, run(llm, [[3]], GOOD)[0].outputs[0].text)


@pytest.mark.parametrize("name", HUGE_STRUCTURES)
def test_a_huge_grammar_is_served_or_refused_in_bounds(spelt, good, name):
    params = SamplingParams(structured_outputs=HUGE_STRUCTURES[name])
    with capped((sandbox.MAX_BYTES >> 20) + 100, 60):
        other = spelt.submit(ids([3]), GOOD)
        try:
            run(spelt, [[3]], params)
        except InputError as error:
            assert "structured_outputs cannot be followed" in str(error)
            assert len(str(error)) < 600
    assert tokens_of([other.result()]) == tokens_of(run(spelt, [[3]], GOOD)) == good


def test_a_compilation_stops_once_it_is_abandoned(spelt, good):
    before, abandoned = set(grammar_processes(spelt)), threading.Event()
    params = SamplingParams(structured_outputs={"regex": "b?" * 50_000})
    with ThreadPoolExecutor() as threads:
        checking = threads.submit(spelt._engine.checker.check_params, params, abandoned=abandoned)
        eventually(lambda: set(grammar_processes(spelt)) - before)
        abandoned.set()
        with pytest.raises(EngineError, match="abandoned"):
            checking.result()
    eventually(lambda: not set(grammar_processes(spelt)) - before)


@pytest.fixture
def slow_compilations(monkeypatch):
    """No grammar compiles in its first attempt. Lists the second attempts, which wait for `go`."""
    attempt, slow, go = Grammars._attempt, [], threading.Event()

    def second_only(own, spec, seconds, abandoned):
        if seconds < grammars.COMPILE_SECONDS:
            return None
        slow.append(spec)
        go.wait()
        return attempt(own, spec, seconds, abandoned)

    monkeypatch.setattr(Grammars, "_attempt", second_only)
    yield slow, go
    go.set()


def test_a_burst_with_a_slow_grammar_shares_it_and_takes_no_more_threads_than_its_own(
    spelt, slow_compilations
):
    (slow, go), params = slow_compilations, SamplingParams(structured_outputs={"regex": "burst"})
    check = partial(spelt._engine.checker.check_params, params, abandoned=threading.Event())
    with ThreadPoolExecutor(50) as threads:
        checks = [threads.submit(check) for _ in range(50)]
        eventually(lambda: sum(each.done() for each in checks) == 2)
        go.set()
    assert Counter(type(each.exception()) for each in checks) == {Busy: 2, type(None): 48}
    assert len(slow) <= 2


def test_a_slow_grammar_is_not_compiled_again_in_a_step(spelt, slow_compilations, monkeypatch):
    slow, go = slow_compilations
    go.set()
    monkeypatch.setattr(grammars, "_MOST_CACHED", 1)
    params = [SamplingParams(structured_outputs={"regex": f"kept{n}"}) for n in range(3)]
    texts = [result.outputs[0].text for result in run(spelt, [[3]] * 3, params)]
    assert (texts, len(slow)) == (["kept0", "kept1", "kept2"], 3)


def test_a_schema_too_deep_for_python_is_refused(spelt):
    schema = reduce(lambda inner, _: {"items": inner}, range(1200), {})
    with pytest.raises(InputError, match="structured_outputs"):
        spelt.submit("a", SamplingParams(structured_outputs={"json": schema}))


def test_other_samples_of_a_grammar_outlive_its_process(make_spelt, good, monkeypatch):
    query, killed = Constraint.query, []

    def killing(constraint, index, output, chunk):
        asked = query(constraint, index, output, chunk)
        if len(output) >= 5 and not killed:
            killed.extend(grammar_processes(llm))
            killed[0].kill()
        return asked

    with make_spelt() as llm:
        monkeypatch.setattr(Constraint, "query", killing)
        outcomes = []
        for handle in [llm.submit(ids([3]), GOOD) for _ in range(3)]:
            with suppress(InputError):
                outcomes.append(tokens_of([handle.result()]))
        assert outcomes == [good] * 2  # the one whose query was unanswered counts as the cause


def test_grammars_outlive_their_parent_process_and_end_with_the_engine(make_spelt, good):
    with make_spelt() as llm:
        run(llm, [[3]], GOOD)
        parent = llm._engine.checker.constraints.grammars._parent.process
        idle = grammar_processes(llm)
        for process in (*idle, parent):
            os.kill(process.pid, signal.SIGKILL)
        parent.wait()
        eventually(lambda: all(map(has_ended, idle)))  # one that dies in a query fails its request
        assert tokens_of(run(llm, [[3]], GOOD)) == good
        (last,) = grammar_processes(llm)
        processes = [last, last.parent()]
    eventually(lambda: all(map(has_ended, processes)))


@pytest.mark.parametrize(("owner", "method"), [(Detokenizer, "add"), (Constraint, "query")])
def test_a_defect_in_the_hosts_work_ends_one_request(spelt, monkeypatch, owner, method):
    expected = tokens_of(run(spelt, [[3]], greedy(20)))
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    params = SamplingParams(stop="!", logprobs=0, structured_outputs={"regex": PATTERN})
    other, bad = spelt.submit(ids([3]), greedy(20)), spelt.submit(ids([3]), params)
    with pytest.raises(EngineError, match="the request failed: ZeroDivisionError"):
        bad.result()
    assert tokens_of([other.result()]) == expected
    assert spelt.stats()["pages_in_use"] == 0


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory, tiny_folder):
    """Every weight is finite, but the logits after token 7 are not."""
    config, tensors = tiny_models.read_checkpoint(tiny_folder("qwen3"))
    tensors = {name: tensor.copy() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor[:, 0] = 0
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0
    tensors["model.embed_tokens.weight"][7, 0] = 100
    tensors["lm_head.weight"][9, 0] = np.finfo(np.float32).max
    folder = tiny_models.write_checkpoint(tmp_path_factory.mktemp("overflowing"), config, tensors)
    return LLM(folder, **TINY_OPTIONS)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([3, 7], {"temperature": 0}),
        ([3, 7], {"top_p": 0.9, "logprobs": 2}),
        ([3], {"logit_bias": {7: 100}}),
        ([7, 3], {"prompt_logprobs": 0, "max_tokens": 1}),
    ],
)
def test_logits_that_overflow_fail_their_request_and_say_why(overflowing, prompt, options):
    clean = greedy(12, logit_bias={7: -100})
    expected = tokens_of(run(overflowing, [[3]], clean))
    other = overflowing.submit(ids([3]), clean)
    with pytest.raises(EngineError, match="NaN or have overflowed"):
        run(overflowing, [prompt], SamplingParams(**options))
    assert tokens_of([other.result()]) == expected
