"""Hand-made plans on a `ModelRunner`. The plain model, which keeps no state, gives the answers."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch import InputError, SamplingParams
from jaxbatch.config import EngineConfig
from jaxbatch.loader.source import ModelSource
from jaxbatch.records import Chunk, PageMove, Plan, Request
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.setup import Setup
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import mesh
from tests.support.tiny_models import random_prompt

PAGE, PAGES, LENGTH, TENTATIVE, SNAPSHOT = 8, 8, 64, 6, 3
OPTIONS = TINY_OPTIONS | {"page_size": PAGE, "max_num_seqs": 2, "max_num_batched_tokens": 16}
TOKENS, OTHERS = random_prompt(LENGTH), random_prompt(LENGTH, seed=1)


def make_runner(folder, max_drafts=TENTATIVE, **options):
    config = EngineConfig(model=folder, **OPTIONS | options)
    setup = Setup.of(config)
    capacity = replace(setup.capacity, max_drafts=max_drafts, buckets=(16,))
    return ModelRunner(replace(setup, capacity=capacity), config)


@pytest.fixture(scope="module")
def runners(glm_folder):
    divided = mesh(2, 2) | {"prefill_overlap_tokens": 16}
    options = {"one": {"num_host_pages": 8}, "divided": divided}
    return cache(lambda name: make_runner(glm_folder, **options[name]))


@pytest.fixture(scope="module")
def expected(glm_folder):
    model = ModelSource.open(str(glm_folder)).load(jnp.dtype("float32"))
    forward = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens)))
    return lambda t: np.asarray(forward(model, np.array(t)))[np.arange(LENGTH - 1), t[1:]]


def pages_of(seat):
    return tuple(range(seat * PAGES, (seat + 1) * PAGES))


def chunk(tokens, start, end, seat=0, tentative=0):
    request = Request(0, tuple(tokens), SamplingParams(prompt_logprobs=0), 0, 1, frozenset())
    own = request, 0, seat, start, request.prompt[start:end], pages_of(seat), False, None
    return Chunk(*own, scored=range(start, end), num_speculative=tentative)


def launch(runner, *chunks, **fields):
    """Through all stages."""
    for plan in [Plan(chunks, **fields), *[Plan()] * (runner.capacity.num_stages - 1)]:
        launched = runner.launch((plan,))
    return launched


def prefill(runner, tokens, end, seat=0):
    for start in range(0, end, 16):
        launch(runner, chunk(tokens, start, min(start + 16, end), seat))


def check(runner, expected, *chunks, **fields):
    for own, result in launch(runner, *chunks, **fields).read():
        logprobs = [scores.logprob for scores in result.prompt_scores]
        np.testing.assert_allclose(
            logprobs, expected(own.request.prompt)[own.scored], atol=1e-4, rtol=0
        )


def page_copies(way, source, target):
    return tuple(PageMove(way, *pair) for pair in zip(source, target))


@pytest.mark.parametrize("name", ["one", "divided"])
@pytest.mark.parametrize(
    ("start", "end", "tentative"), [(0, 6, 6), (0, 11, 6), (21, 27, 6), (18, 34, 6), (31, 32, 1)]
)
def test_rollback_to_every_tentative_position(runners, expected, name, start, end, tentative):
    runner = runners(name)  # when divided, (0, 11) has tentative tokens in both halves
    for kept in range(end - tentative, end + 1):
        prefill(runner, TOKENS, start)
        check(runner, expected, chunk(TOKENS, start, end, tentative=tentative))
        changed = TOKENS[:kept] + OTHERS[kept:]
        check(runner, expected, chunk(changed, kept, kept + 2, tentative=1))
        check(runner, expected, chunk(changed, kept + 1, kept + 17))


@pytest.mark.parametrize("name", ["one", "divided"])
def test_a_copy_of_a_slot_is_a_snapshot_and_a_fork(runners, expected, name):
    runner = runners(name)
    prefill(runner, TOKENS, 16)
    launch(runner, chunk(TOKENS, 16, 27, tentative=1))
    saved = PageMove("slot", 0, SNAPSHOT), *page_copies("within", pages_of(0), pages_of(1))
    check(runner, expected, chunk(TOKENS, 27, 40), moves=saved)
    forked = chunk(TOKENS[:26] + OTHERS[26:], 26, 36, seat=1)
    check(runner, expected, forked, chunk(TOKENS, 40, 45), moves=(PageMove("slot", SNAPSHOT, 1),))


def exported(runner, end):
    """The moves that bring a prompt from seat 0 to another runner's seat 1."""
    prefill(runner, TOKENS, end - 3)
    pages, setup = pages_of(0)[: -(-end // PAGE)], runner.setup
    last = chunk(TOKENS, end - 3, end, tentative=1)
    launched = launch(runner, last, exports=pages, slot_exports=(0,))
    (slot,), moves = launched.exported_slots[0], []
    for index, page in enumerate(launched.exported[0]):
        data = setup.page_layout.join(page, min(PAGE, end - index * PAGE))
        moves.append(PageMove("import", 0, pages_of(1)[index], data))
    return (*moves, PageMove("import_slot", 0, 1, setup.slot_layout.join(slot)))


@pytest.mark.parametrize(("source", "target"), [("one", "divided"), ("divided", "one")])
def test_hand_off_between_meshes_at_every_offset(runners, expected, source, target):
    for end in range(24, 30):
        moves = exported(runners(source), end)
        prefill(runners(target), OTHERS, 48, seat=1)
        start = end - end % 2  # with and without the tentative token
        check(runners(target), expected, chunk(TOKENS, start, start + 16, seat=1), moves=moves)


def test_a_slot_with_other_rings_is_refused(runners, glm_folder):
    with pytest.raises(InputError, match="same model and speculative_config"):
        launch(make_runner(glm_folder, max_drafts=0), moves=exported(runners("one"), 9))


def test_nothing_compiles_after_warmup(glm_folder):
    runner = make_runner(glm_folder, num_host_pages=8, num_pages=4)  # as many pages as slots
    list(runner.warmup())
    before = runner.stats()["compilations"]
    moves = [PageMove(way, 0, 0) for way in ("slot", "within", "out", "in")]
    own = chunk(TOKENS, 0, 9)._replace(pages=(0, 1))
    launched = launch(runner, own, moves=tuple(moves), exports=(0,), slot_exports=(0,))
    data = runner.setup.slot_layout.join(launched.exported_slots[0][0])
    launch(runner, moves=(PageMove("import_slot", 0, 1, data),)).wait()
    assert runner.stats()["compilations"] == before


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16", "unroll_layers": True}, mesh(2, 2) | {"prefill_overlap_tokens": 16}],
    ids=["unrolled bfloat16", "looped on a mesh"],
)
def test_a_step_copies_no_pool_and_does_not_grow_with_the_room(glm_folder, options):
    def step_bytes(room, snapshots):
        longer = {"hf_overrides": {"max_position_embeddings": room}, "num_pages": room // PAGE}
        config = EngineConfig(model=glm_folder, **OPTIONS | longer | options)
        setup = Setup.of(config)
        capacity = replace(setup.capacity, num_snapshots=snapshots)
        runner = ModelRunner(replace(setup, capacity=capacity), config)
        launch(runner, chunk(TOKENS, 0, 16), moves=(PageMove("slot", 0, 1),))
        compiled = runner.programs.compiled.values()
        smallest = min(x.nbytes for x in jax.tree.leaves(runner.forward.state.pools))
        sizes = [program.memory_analysis().temp_size_in_bytes for program in compiled]
        return np.array(sizes), smallest // config.num_devices

    (few, _), (many, smallest_pool) = step_bytes(1 << 13, 8), step_bytes(1 << 20, 10_000)
    assert (many - few).max() < smallest_pool  # XLA packs the buffers a little differently
