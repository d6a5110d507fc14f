"""The promise on meshes of stages, tensor shards and replicas, in one process."""

import json
import threading
from collections import Counter

import jax
import pytest

from jaxbatch import LLM, InputError, SamplingParams
from jaxbatch.config import EngineConfig
from jaxbatch.engine import startup
from jaxbatch.entrypoints import bench
from jaxbatch.loader.convert import convert_model
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.pending import PendingOutput
from tests.conftest import TINY_OPTIONS
from tests.support.fake_runner import FakeRunner
from tests.support.helpers import greedy, ids, mesh, run, tokens_of
from tests.support.tiny_models import SMOL, VOCAB, random_prompt
from tests.support.traffic import PARAMS, PROMPTS, assert_same


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param(
            (3, 1, 2),
            {"num_pages": 24},
            marks=pytest.mark.usual_programs(two_samplers=True, small_bucket=1),
        ),
        # Fewer KV heads than shards
        pytest.param((1, 4, 1), {}, marks=pytest.mark.usual_programs(small_bucket=8)),
        ((2, 2, 2), {"num_pages": 24, "num_host_pages": 200}),
    ],
    ids=str,
)
def test_a_mesh_gives_the_tokens_of_one_device(make_deep, deep_alone, sizes, options):
    with make_deep(*sizes, **options) as llm:
        assert_same(run(llm, PROMPTS * 2, PARAMS * 2), deep_alone * 2)
        assert llm.stats()["pages_in_use"] == llm.stats()["host_pages_in_use"] == 0


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_biases_tied_heads_and_one_kv_head_are_sharded_rightly(make_llm, record, name):
    llm = make_llm(name, **mesh(2, 2))
    case = record(name)["cases"][1]
    assert tokens_of(run(llm, [case["prompt"]], greedy(16))) == [[case["greedy"][:16]]]


@pytest.mark.optimised
@pytest.mark.usual_programs(small_bucket=4)
def test_smollm2_on_four_stages_gives_the_tokens_of_transformers(record):
    cases = record("smollm2")["cases"][:2]
    options = {"max_num_batched_tokens": 4, "num_pages": 8, "skip_tokenizer_init": True}
    with LLM(SMOL, dtype="float32", pipeline_parallel_size=4, **options) as llm:
        results = run(llm, [case["prompt"] for case in cases], greedy(16))
    assert tokens_of(results) == [[case["greedy"][:16]] for case in cases]


def test_a_converted_model_restores_into_a_mesh(deep_folder, deep_alone, tmp_path):
    convert_model(EngineConfig(model=deep_folder, skip_tokenizer_init=True), tmp_path / "c", print)
    assert_same(run(LLM(tmp_path / "c", **TINY_OPTIONS | mesh(2, 2)), PROMPTS, PARAMS), deep_alone)


def test_two_prefill_halves_keep_each_requests_own_parameters(make_deep, deep_alone):
    llm = make_deep(2, 2, max_num_batched_tokens=32, prefill_overlap_tokens=16, max_num_seqs=16)
    assert_same(run(llm, PROMPTS, PARAMS), deep_alone)
    assert llm.stats()["overlapped_steps"] > 1


@pytest.mark.shares_programs
def test_aborts_in_every_micro_batch_of_four_stages_return_every_page(make_deep, monkeypatch):
    llm, prompts = make_deep(4), [random_prompt(5, seed) for seed in range(8)]
    expected = tokens_of(run(llm, prompts, greedy(40)))
    handles, aborted, read, submitted = {}, [], PendingOutput.read, threading.Event()

    def abort_one_in_each_stage(launch):
        assert submitted.wait(60)
        if not aborted and all(len(step[0].decodes.rows) == 2 for step in launch.stages):
            owners = llm._engine.loop.core.scheduler.replicas[0].table.owners
            rows = (step[0].decodes.rows[0] for step in launch.stages)
            aborted.extend(owners[row][0].request.prompt for row in rows)
            for prompt in aborted:
                handles[prompt].abort()
        return read(launch)

    monkeypatch.setattr(PendingOutput, "read", abort_one_in_each_stage)
    handles |= {tuple(prompt): llm.submit(ids(prompt), greedy(40)) for prompt in prompts}
    submitted.set()
    outputs = [handle.result().outputs[0] for handle in handles.values()]
    assert Counter(output.finish_reason for output in outputs) == {"abort": 4, "length": 4}
    for output, (tokens,) in zip(outputs, expected):
        assert output.token_ids == tokens[: len(output.token_ids)]
    assert llm.stats()["pages_in_use"] == 0


@pytest.mark.shares_programs
def test_a_warmup_in_mid_generation_spares_what_is_between_stages(make_deep, monkeypatch):
    llm = make_deep(2, max_num_seqs=2, max_num_batched_tokens=1)
    prompts, launch = [random_prompt(3), random_prompt(4)], ModelRunner.execute
    expected = tokens_of(run(llm, prompts, greedy(4)))
    monkeypatch.setattr(ModelRunner, "execute", lambda *a: [*a[0].warmup()] and launch(*a))
    assert tokens_of(run(llm, prompts, greedy(4))) == expected


@pytest.mark.usual_programs
@pytest.mark.parametrize("stages", [2, 3])
def test_each_device_holds_an_even_share_of_smollm2(stages):
    before = {id(array) for array in jax.live_arrays()}
    options = {"max_num_seqs": 4, "num_pages": 64, "skip_tokenizer_init": True}
    with LLM(SMOL, dtype="bfloat16", pipeline_parallel_size=stages, **options):
        buffers = {
            shard.data.unsafe_buffer_pointer(): shard
            for array in [array for array in jax.live_arrays() if id(array) not in before]
            for shard in array.addressable_shards
        }
        held = Counter()
        for shard in buffers.values():
            held[shard.device.id] += shard.data.nbytes
    weights, pages = 2 * 134_515_008, 2 * 64 * (30 * 2 * 3 * 64 * 64)
    shares = [count * stages / (weights + pages) for count in held.values()]
    print(shares)
    assert shares == pytest.approx([1] * stages, rel=0.15)


@pytest.mark.usual_programs
@pytest.mark.parametrize("seats", [32, 256])
def test_four_stages_are_kept_full_and_the_trace_shows_it(
    deep_folder, tmp_path, monkeypatch, seats
):
    monkeypatch.setattr(startup, "ModelRunner", FakeRunner)
    options = bench.ENGINE_OPTIONS | {"max_num_seqs": seats, "trace_file": tmp_path / "trace.json"}
    llm = LLM(deep_folder, skip_tokenizer_init=True, pipeline_parallel_size=4, **options)
    workload = bench.make_workload("mixed", VOCAB, count=256)
    bench.time_workload(llm, workload)

    events = [e for e in json.loads(options["trace_file"].read_text()) if e["ph"] == "X"]
    real = sum(len(prompt) + length - 1 for prompt, length in workload)
    for stage in range(4):
        assert sum(e["args"]["tokens"] for e in events if e["tid"] == stage + 1) == real
    buckets = {event["ts"]: event["args"]["bucket"] for event in events}
    stats = llm.stats()
    assert len(buckets) == stats["steps"]
    assert sum(buckets.values()) == stats["scheduled_tokens"] + stats["padded_tokens"]
    print(fill := 4 * real / (4 * sum(buckets.values())))
    assert fill >= 0.8


def test_replicas_are_sized_for_their_own_share(make_deep):
    def blocks(llm):
        runner = llm._engine.loop.core.executor
        held = (
            runner.forward.kv_cache.pools,
            runner._sampler._penalties,
            runner.forward.activations,
        )
        return [array.addressable_data(0).shape for array in jax.tree.leaves(held)]

    assert blocks(make_deep(data=4)) == blocks(make_deep())


@pytest.mark.shares_programs
def test_four_pools_of_sequences_take_turns_and_nothing_is_recomputed(make_deep, monkeypatch):
    monkeypatch.setattr("jaxbatch.scheduler.swapping.TIME_SLICE_TOKENS", 24)
    prompts = [random_prompt(9, seed) for seed in range(8)]
    params = [
        SamplingParams(max_tokens=88, seed=seed, ignore_eos=True, presence_penalty=0.3)
        for seed in range(8)
    ]
    expected = tokens_of(run(make_deep(), prompts, params))
    llm = make_deep(2, num_pages=48, num_host_pages=192)  # a sequence grows to 24 pages
    handles = [llm.submit(ids(prompt), p) for prompt, p in zip(prompts, params)]
    assert tokens_of([handle.result() for handle in handles]) == expected
    stats = llm.stats()
    assert stats["recomputed_tokens"] == stats["preemptions"] == 0
    assert stats["scheduled_tokens"] == 8 * 96
    assert stats["fetched_bytes"] > 0
    assert stats["pages_in_use"] == stats["host_pages_in_use"] == 0


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((1, 3, 1), {}, "tensor_parallel_size=3 does not divide.*4 heads and 2 kv_heads"),
        ((1, 8, 1), {}, "tensor_parallel_size=8 does not divide.*4 heads"),
        ((6, 1, 1), {}, "pipeline_parallel_size=6 exceeds the model's 5 layers"),
        ((4, 2, 2), {}, "needs 16 devices, but there are 8"),
        ((3, 1, 1), {"devices": [4, 5]}, "needs 3 devices, but there are 2"),
    ],
)
def test_an_impossible_mesh_is_refused_with_the_sizes_that_work(make_deep, sizes, options, reason):
    working = "2 x 1 x 1, 1 x 2 x 1$" if options else "4 x 2 x 1, 1 x 4 x 2, 2 x 4 x 1$"
    with pytest.raises(InputError, match=f"{reason}.*can be 1, 2, 4, .* 1 to 5.*{working}"):
        make_deep(*sizes, **options)
