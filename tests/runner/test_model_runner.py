import jax
import jax.numpy as jnp
import pytest

from jaxbatch import LLM, InputError, SamplingParams
from jaxbatch.engine import startup
from jaxbatch.entrypoints import bench
from jaxbatch.kernels.reference.attention import GpuXlaAttention
from jaxbatch.runner import setup
from jaxbatch.runner.platforms import gpu
from tests.kernels.interpreter import gpu_on_cpus
from tests.support.fake_runner import FakeRunner
from tests.support.helpers import mesh, run, tokens_of
from tests.support.tiny_models import VOCAB, random_prompt

ON_A_GPU = {"max_num_seqs": 4, "max_num_batched_tokens": 16} | mesh(2, 2)
ON_A_GPU |= {"prefill_overlap_tokens": 16, "num_pages": 80, "num_host_pages": 200}


@pytest.mark.parametrize(
    ("gpu_variant", "layout"),
    [
        pytest.param(False, {}, marks=pytest.mark.usual_programs(small_bucket=1)),
        pytest.param(True, ON_A_GPU, marks=pytest.mark.usual_programs(two_samplers=True)),
    ],
    ids=["every sampler", "every bucket"],
)
def test_nothing_is_traced_or_compiled_after_warmup(
    make_llm, monkeypatch, llm, gpu_variant, layout
):
    options = [
        {"temperature": 0},
        {"top_k": 4, "logprobs": 0},
        {"top_p": 0.5, "n": 3, "logprobs": 7},
        {"temperature": 0, "presence_penalty": 1, "prompt_logprobs": 1},
        {"min_tokens": 3, "logit_bias": {4: 1}, "prompt_logprobs": 20},
    ]
    params = [SamplingParams(max_tokens=4 + i, seed=i, **o) for i, o in enumerate(options)]
    prompts = [random_prompt(length) for length in (300, 1, 18, 70, 5)]
    expected = tokens_of(run(llm, prompts, params))
    if gpu_variant:
        monkeypatch.setattr(setup, "platform_of", lambda device: gpu_on_cpus(GpuXlaAttention()))
    fresh = make_llm(**layout)
    events = []

    def listen(event, duration, **details):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fresh.warmup()
        before, compilations = len(events), fresh.stats()["compilations"]
        assert tokens_of(run(fresh, prompts, params)) == expected
        for prompt, p in zip(prompts, params):
            run(fresh, [prompt], p)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(events) == before > 0
    assert fresh.stats()["compilations"] == compilations > 0


def test_a_second_process_takes_its_programs_from_disk(tiny_folder, tmp_path, monkeypatch, start):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = """
import collections, json, sys, jax, jaxbatch
jax.config.update("jax_compilation_cache_dir", None)  # the suite's, which a fork inherits
jax.numpy.ones(3)  # JAX has compiled something before the engine starts
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
llm = jaxbatch.LLM(sys.argv[1], skip_tokenizer_init=True, max_num_batched_tokens=1)
llm.generate({"prompt_token_ids": [3, 4]}, use_tqdm=False)
print("REPORT", json.dumps(events))
"""
    first, second = (start(["-c", program, tiny_folder("llama")]).report() for _ in range(2))
    assert second["cache_hits"] == first["cache_misses"] > 3
    assert "cache_misses" not in second
    assert list((tmp_path / "jaxbatch").iterdir())


@pytest.mark.parametrize(
    ("name", "unroll", "dtype", "layout"),
    [
        ("llama", True, "bfloat16", {}),
        ("qwen2", False, "float32", mesh(2, 2)),
    ],
)
def test_temporary_memory_does_not_grow_with_the_pool(make_llm, name, unroll, dtype, layout):
    def temporaries(num_pages):
        llm = make_llm(name, num_pages=num_pages, dtype=dtype, unroll_layers=unroll, **layout)
        run(llm, [[3, 4, 5, 6]], SamplingParams(n=2, max_tokens=2, ignore_eos=True))
        compiled = llm._engine.loop.core.executor.programs.compiled
        assert {"forward", "copy_page"} <= {key[0].__name__ for key in compiled}
        return [program.memory_analysis().temp_size_in_bytes for program in compiled.values()]

    assert temporaries(128) == temporaries(8192)


def test_xla_knows_the_options_for_gpu_meshes():
    program = jax.jit(jnp.negative).lower(1.0)
    assert program.compile(gpu._MESH_OPTIONS)(1.0) == -1
    with pytest.raises(Exception, match="xla_gpu_no_such_option"):
        program.compile({"xla_gpu_no_such_option": True})


@pytest.mark.usual_programs
def test_padding_is_under_a_tenth_on_the_mixed_workload(tiny_folder, monkeypatch):
    monkeypatch.setattr(startup, "ModelRunner", FakeRunner)
    llm = LLM(tiny_folder("llama"), skip_tokenizer_init=True, **bench.ENGINE_OPTIONS)
    bench.time_workload(llm, bench.make_workload("mixed", VOCAB))
    assert 0 < llm.stats()["padded_tokens"] < 0.1 * llm.stats()["scheduled_tokens"]


def test_a_model_too_large_for_the_device_is_refused_before_its_weights_are_read(make_llm):
    huge = {"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 100}
    with pytest.raises(InputError, match=r"does not fit.*GiB for weights.*smaller model"):
        make_llm(hf_overrides=huge)
    with pytest.raises(InputError, match=r"num_pages=10000000000.*lower num_pages"):
        make_llm(num_pages=10**10)


def test_a_truncated_entry_of_the_disk_cache_is_replaced_without_a_warning(start, tmp_path):
    script = (
        "import jax; from jaxbatch.runner.compilation import enable_disk_cache; "
        "enable_disk_cache(); print('REPORT', jax.jit(lambda x: x + 1)(1))"
    )
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    start(["-c", script], environment).report()
    (entry,) = tmp_path.glob("cache/*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    again = start(["-c", script], environment)
    assert again.report() == 2 and "Warning" not in again.output
    assert entry.stat().st_size > 20
