"""A GPU's defaults, merged weights and kernels, run on CPU devices."""

import threading
import warnings

import jax
import numpy as np
import pytest

import jaxbatch
from jaxbatch import LLM, load_model
from jaxbatch.config import EngineConfig
from jaxbatch.models.families import FAMILIES
from jaxbatch.models.llama import Llama
from jaxbatch.runner import ahead_of_time
from jaxbatch.runner.compilation import Programs
from jaxbatch.runner.forward.forward_pass import ForwardPass
from jaxbatch.runner.setup import Setup, overlap_from
from tests.conftest import TINY_OPTIONS
from tests.kernels.interpreter import cpus_as_gpus
from tests.spec_decode.oracle import fixed
from tests.support.helpers import bfloat16_error_ratio, greedy, mesh, run, tokens_of
from tests.support.tiny_models import KERNEL_SHAPED, write_model, write_trained
from tests.support.traffic import PARAMS, PROMPTS, assert_same


def matrices_of(llm):
    """The shapes of the first layer's matrices, on a device."""
    first = llm._engine.loop.core.executor.forward.stages.leaves
    blocks = (array.addressable_data(0).shape for array in first)
    return {shape[1:] for shape in blocks if len(shape) == 3}


def test_merged_weights_give_the_same_answers_on_a_mesh_and_after_updates(
    make_deep, deep_folder, deep_alone, tmp_path
):
    with cpus_as_gpus():
        llm = make_deep(2, 2)  # with biases, and stages of unequal depth
        assert matrices_of(llm) == {(32 + 16 + 16, 64), (64, 32), (48 + 48, 64), (64, 48)}
    assert_same(run(llm, PROMPTS, PARAMS), deep_alone)
    for original in (load_model(deep_folder), deep_folder):
        llm.update_weights(write_trained(deep_folder, tmp_path))
        assert tokens_of(run(llm, PROMPTS[:1], PARAMS[0])) != tokens_of(deep_alone[:1])
        llm.update_weights(original)
        assert_same(run(llm, PROMPTS[:1], PARAMS[0]), deep_alone[:1])


def test_a_hybrid_model_with_experts_and_its_predictor_take_the_same_layout(glm_folder, record):
    options = {"page_size": 8, "unroll_layers": False} | fixed(
        method="mtp", num_speculative_tokens=1
    )
    with cpus_as_gpus():
        llm = LLM(glm_folder, **TINY_OPTIONS | options)
    case = record("glm5_next")["cases"][1]
    assert tokens_of(run(llm, [case["prompt"]], greedy(12))) == [[case["greedy"][:12]]]
    assert llm.stats()["draft_tokens"] > 0


class OwnMLP(jaxbatch.GatedMLP):
    def __call__(self, x, context):
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), context)


class FromOutside(Llama):
    def layer(self, config, index):
        mlp = OwnMLP(config.hidden_size, config.intermediate_size)
        return jaxbatch.DecoderLayer(config, jaxbatch.Attention(config), mlp)


def test_a_layer_from_outside_keeps_its_own_projections(make_llm, record, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", FromOutside)
    with cpus_as_gpus():
        llm = make_llm()
    case = record("llama")["cases"][1]
    assert tokens_of(run(llm, [case["prompt"]], greedy(8))) == [[case["greedy"][:8]]]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
def test_the_kernels_and_merged_weights_meet_the_bfloat16_bound(tmp_path, record):
    """The long prompt's last chunks are split. Narrow tiles take `mma`, as on other cards."""
    folder = write_model(tmp_path, "qwen2", **KERNEL_SHAPED)
    options = {"dtype": "bfloat16", "page_size": 32, "max_num_batched_tokens": 48}
    with cpus_as_gpus("hopper", min_split_blocks=1), LLM(folder, **TINY_OPTIONS | options) as llm:
        assert 0.1 < bfloat16_error_ratio(llm, record("kernel_shaped")["cases"]) <= 1.5


def test_all_reduces_in_bfloat16_meet_the_bound(make_llm, record):
    with cpus_as_gpus():
        llm = make_llm("llama3", dtype="bfloat16", max_num_batched_tokens=32, **mesh(1, 4))
    assert 0.1 < bfloat16_error_ratio(llm, record("llama3")["cases"]) <= 1.5


def test_a_float32_config_warns_that_a_gpu_runs_in_float32(tiny_folder):
    def dtype(name, **options):
        return Setup.of(EngineConfig(model=tiny_folder(name), num_pages=8, **options)).dtype

    with cpus_as_gpus(), pytest.warns(UserWarning, match='pass dtype="bfloat16"'):
        assert dtype("qwen3") == "float32"
    with warnings.catch_warnings(action="error"):
        assert dtype("qwen3") == "float32"  # on a CPU
        with cpus_as_gpus():
            assert (dtype("qwen3", dtype="float32"), dtype("llama")) == ("float32", "bfloat16")


@pytest.mark.parametrize("largest", [None, 5, 8192, 20_000, 131_072])
@pytest.mark.parametrize("options", [{}, mesh(1, 2), mesh(1, 2) | {"prefill_overlap_tokens": 2}])
def test_warmup_has_at_most_25_step_programs(tiny_folder, monkeypatch, largest, options):
    config = EngineConfig(model=tiny_folder("llama"), max_num_batched_tokens=largest, **options)
    with cpus_as_gpus():
        setup = Setup.of(config)
    shapes, buckets = set(), setup.capacity.buckets
    monkeypatch.setattr(ForwardPass, "_launch", lambda self, batch, shape, *rest: shapes.add(shape))
    with ahead_of_time.AheadOfTime(setup) as own:
        list(ForwardPass(own.setup, own, overlap_from(config)).warmup(None))
    assert len(buckets) <= len(shapes) <= 25
    assert buckets[-1] == (largest or 4096)
    assert np.all(np.diff(buckets) <= buckets[:-1])  # padding never more than doubles a step


@pytest.mark.usual_programs
def test_warmup_compiles_in_parallel_and_shows_its_progress(make_llm, monkeypatch, capsys):
    compile_, two = jax.stages.Lowered.compile, threading.Barrier(2)
    waiting = iter([lambda: two.wait(60)] * 2)

    def compile_beside_another(*args):
        next(waiting, int)()
        return compile_(*args)

    def launch(self, key, lower, arrays):
        return self.compiled[key](*arrays)  # so that each must have been compiled ahead

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_beside_another)
    monkeypatch.setattr(Programs, "_launch", launch)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llm = make_llm(max_num_batched_tokens=2, max_num_seqs=1)
    llm.warmup()
    assert "{0}/{0}".format(llm.stats()["compilations"]) in capsys.readouterr().err
