"""Checkpoints that each format's own package has packed, against transformers."""

import json
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxbatch import LLM, InputError, load_model
from jaxbatch.loader.source import ModelSource
from jaxbatch.loader.weights import stored_tensors
from tests.conftest import TINY_OPTIONS
from tests.kernels.interpreter import cpus_as_gpus, matmul
from tests.loader.test_convert import convert
from tests.support.helpers import greedy, mesh, prompt_logprobs, run
from tests.support.quantized import BASES, PROMPT, record_of, write_quantized
from tests.support.tiny_models import read_checkpoint, write_checkpoint

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_quantized(tmp_path_factory.mktemp(name), name))


def logprobs_of(llm):
    return np.array(prompt_logprobs(run(llm, [PROMPT], greedy(1, prompt_logprobs=0))[0]))


def logprobs(folder, **options):
    with LLM(folder, **TINY_OPTIONS | options) as llm:
        return logprobs_of(llm)


def assert_recorded(found, name):
    print(f"{np.abs(found - record_of(name)['logprobs']).max():.1e}")
    np.testing.assert_allclose(found, record_of(name)["logprobs"], atol=TOLERANCE)


def quantized_names(folder):
    tensors = jax.tree.leaves(ModelSource.open(str(folder)).describe(jnp.dtype("float32")))
    return {one.name for t in tensors if t.matrix for one in t.unquantized().split()}


@pytest.mark.parametrize("name", BASES)
def test_logprobs_are_those_of_transformers_on_the_dequantized_weights(folder_of, name):
    assert_recorded(logprobs(folder_of(name), **mesh(1, 2)), name)


def test_whole_experts_on_each_device_keep_their_own_order_of_inputs(folder_of):
    name = "gptq-desc-act-experts"
    assert_recorded(logprobs(folder_of(name), **mesh(1, 2), enable_expert_parallel=True), name)


@jax.jit
def plain_logprobs(model):
    logprobs = jax.nn.log_softmax(model(jnp.array(PROMPT)))
    return logprobs[np.arange(len(PROMPT) - 1), np.array(PROMPT[1:])]


@pytest.mark.parametrize("name", BASES)
def test_the_module_for_trainers_is_dequantized(folder_of, name):
    assert_recorded(np.asarray(plain_logprobs(load_model(folder_of(name)))), name)


@pytest.mark.parametrize("name", BASES)
def test_the_engine_holds_what_was_quantized_as_it_is(folder_of, name, tmp_path):
    """Without the weights at hand, by the config's list of skipped layers."""
    folder, expected = folder_of(name), set(record_of(name)["quantized"]) - {"lm_head.weight"}
    assert quantized_names(folder) == expected
    for file in folder.glob("*.json"):
        (tmp_path / file.name).write_text(file.read_text())
    unlisted = {"model.layers.0.self_attn.k_proj.weight"} if "gptq" in name else set()
    assert quantized_names(tmp_path) == expected | unlisted


@pytest.mark.parametrize(
    "name", ["fp8-block", "awq-experts", "gptq-desc-act", "ct-w4a16-asymmetric", "modelopt-nvfp4"]
)
def test_converting_keeps_the_packed_tensors(folder_of, name, tmp_path):
    output = convert(folder_of(name), tmp_path / "converted")
    restored = ocp.StandardCheckpointer().restore(output / "orbax")
    for key, tensor in read_checkpoint(folder_of(name))[1].items():
        if key.endswith(("qweight", "qzeros", "g_idx", "_packed")):
            np.testing.assert_array_equal(restored[key], tensor)
    assert quantized_names(output) == quantized_names(folder_of(name))
    assert_recorded(logprobs(output, **mesh(1, 2)), name)


def test_dummy_weights_run_and_are_replaced_by_packed_arrays(folder_of):
    name = "gptq-desc-act"
    with LLM(folder_of(name), load_format="dummy", **TINY_OPTIONS | mesh(1, 2)) as llm:
        assert np.isfinite(logprobs_of(llm)).all()
        with pytest.raises(InputError, match="quantised matrices"):
            llm.update_weights(load_model(folder_of(name)))
        llm.update_weights(read_checkpoint(folder_of(name))[1])
        assert_recorded(logprobs_of(llm), name)


def test_a_worker_is_sent_unpacked_weights(folder_of, workers):
    folder = folder_of("gptq-desc-act")
    address = workers.in_thread(model=folder, load_format="dummy").address
    with LLM(folder, workers=[address], load_format="dummy", **TINY_OPTIONS) as llm:
        llm.update_weights(folder)
        assert_recorded(logprobs_of(llm), "gptq-desc-act")


def test_other_spellings_of_gptq_give_the_same_weights(folder_of, tmp_path):
    """GPTQModel's second format stores zero points as they are, and old files have zero biases."""
    config, tensors = read_checkpoint(folder_of("gptq-desc-act"))
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    tensors |= {key: t + 0x11111111 for key, t in tensors.items() if key.endswith("qzeros")}
    tensors["model.layers.0.mlp.up_proj.bias"] = np.zeros(96, np.float16)
    folder = write_checkpoint(tmp_path, config, tensors)
    assert_recorded(np.asarray(plain_logprobs(load_model(folder))), "gptq-desc-act")


def test_a_mixed_checkpoint_of_nvidias_names_each_layers_format(folder_of, tmp_path):
    config, fp8 = read_checkpoint(folder_of("modelopt-fp8-channel"))
    fp4 = read_checkpoint(folder_of("modelopt-nvfp4"))[1]
    tensors = {k: t for k, t in fp8.items() if "mlp" not in k}
    tensors |= {k: t for k, t in fp4.items() if "mlp" in k}
    layers = {
        key.removesuffix(".weight"): {
            "quant_algo": "W4A16_NVFP4" if "mlp" in key else "FP8_PER_CHANNEL_PER_TOKEN"
        }
        for key in record_of("modelopt-fp8-channel")["quantized"]
    }
    declared = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    config["quantization_config"] = declared | {"quantized_layers": layers}
    mixed = load_model(write_checkpoint(tmp_path, config, tensors)).layers[1]
    attention, mlp = (load_model(folder_of(f"modelopt-{n}")) for n in ("fp8-channel", "nvfp4"))
    expected = attention.layers[1].self_attn, mlp.layers[1].mlp
    jax.tree.map(np.testing.assert_array_equal, (mixed.self_attn, mixed.mlp), expected)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
def test_the_gpus_layout_and_kernels_stray_no_further_than_xla(folder_of):
    """test_lora.py does so for FP8."""
    name, options = "gptq-desc-act-experts", mesh(1, 2)
    options |= {"dtype": "bfloat16", "max_num_batched_tokens": 24}
    as_gpus = cpus_as_gpus(matmul=matmul("ampere"))  # on a mesh, the interpreter mixes up barriers
    with as_gpus, LLM(folder_of(name), **TINY_OPTIONS | options) as llm:
        leaves = llm._engine.loop.core.executor.forward.stages.leaves
        assert any(array.dtype == "uint16" for array in leaves)
        # The prompt's own tokens are too few: the ratio would waver by a fifth.
        entries = run(llm, [PROMPT], greedy(1, prompt_logprobs=20))[0].prompt_logprobs[1:]
    places, tokens = np.array([(at, token) for at, own in enumerate(entries) for token in own]).T
    found = np.array([entries[at][token].logprob for at, token in zip(places, tokens)])
    score = jax.jit(lambda model: jax.nn.log_softmax(model(jnp.array(PROMPT))))
    exact, plain = (
        np.asarray(score(load_model(folder_of(name), dtype=dtype)))
        for dtype in ("float32", "bfloat16")
    )
    ours, xla = (np.linalg.norm(x - exact[places, tokens]) for x in (found, plain[places, tokens]))
    print(ours / xla)
    assert ours < 1.5 * xla


CT_GROUP = "config_groups", "group_0", "weights"


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("awq", ["quant_method"], "bitsandbytes"),
        ("awq", ["version"], "gemv"),
        ("awq", ["backend"], "llm-awq"),
        ("awq", ["zero_point"], False),
        ("awq", ["group_size"], 0),
        ("gptq-desc-act", ["bits"], 8),
        ("gptq-desc-act", ["checkpoint_format"], "marlin"),
        ("gptq-desc-act", ["dynamic", "+:.*mlp.*"], {"bits": 8}),
        ("ct-w4a16", [*CT_GROUP, "num_bits"], 8),
        ("ct-w4a16", [*CT_GROUP[:2], "format"], "int-quantized"),
        ("ct-w4a16", ["sparsity_config", "format"], "sparse-24-bitmask"),
        ("ct-w4a16", ["transform_config"], {"config_groups": "R4"}),
        ("ct-w4a16", ["ignore"], "lm_head"),
        ("ct-fp8-block", [*CT_GROUP, "strategy"], "group"),
        ("ct-fp8-tensor-kv", ["kv_cache_scheme", "num_bits"], 4),
        ("modelopt-nvfp4", ["quantization", "quant_algo"], "NVFP4_AWQ"),
        ("modelopt-mxfp4", ["quantization", "group_size"], 16),
        ("modelopt-nvfp4", ["quantization", "kv_cache_quant_algo"], "NVFP4"),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name_without_the_weights(
    folder_of, tmp_path, name, path, value
):
    config, ((file, declared),) = (
        read_checkpoint(folder_of(name))[0],
        record_of(name)["files"].items(),
    )
    section = declared
    for key in path[:-1]:
        section = section.setdefault(key, {})
    section[path[-1]] = value
    own = config | {"quantization_config": declared} if file == "config.json" else declared
    for each, values in ({"config.json": config} | {file: own}).items():
        (tmp_path / each).write_text(json.dumps(values))
    with pytest.raises(InputError) as refusal:
        LLM(tmp_path, **TINY_OPTIONS)
    assert f"{path[-1]}={value!r}, which is not implemented" in str(refusal.value)


@pytest.mark.parametrize(
    ("last", "change", "complaint"),
    [
        ("qzeros", None, r"lacks .*up_proj\.qzeros"),
        ("qweight", lambda t: t.T.copy(), r"qweight is \(96, 8\), but config.json implies \(8, 96"),
        ("qweight", lambda t: t.view(np.float32), "is F32, but its quantisation implies I32"),
        ("scales", lambda t: t * np.inf, "scales holds NaN or infinity"),
        ("g_idx", lambda t: t * 0, "does not put 32 inputs in each group"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folder_of, tmp_path, last, change, complaint):
    config, tensors = read_checkpoint(folder_of("gptq-desc-act"))
    tensor = tensors.pop(key := f"model.layers.1.mlp.up_proj.{last}")
    tensors |= {key: change(tensor)} if change else {}
    with pytest.raises(InputError, match=complaint):
        LLM(write_checkpoint(tmp_path, config, tensors), **TINY_OPTIONS)


def test_the_option_must_agree_with_the_checkpoint(folder_of, tiny_folder):
    for name, option in [("awq", "awq_marlin"), ("ct-fp8-block", "fp8")]:
        assert_recorded(logprobs(folder_of(name), quantization=option, **mesh(1, 2)), name)
    with pytest.raises(InputError, match="'fp8', but the checkpoint is quantised by 'awq'"):
        LLM(folder_of("awq"), quantization="fp8")
    with pytest.raises(InputError, match="'gptq', but the checkpoint is not quantised"):
        LLM(tiny_folder("llama"), quantization="gptq")


@pytest.mark.parametrize(
    ("name", "shards"), [("ct-fp8-tensor-kv", 1), ("modelopt-fp8-tensor-kv", 2)]
)
def test_an_fp8_kv_cache_takes_the_checkpoints_scales(folder_of, name, shards, tmp_path):
    """A key that lies between two FP8 numbers may round either way, so it is not exact."""
    expected, unrounded = (np.array(record_of(name)[k]) for k in ("fp8_kv_logprobs", "logprobs"))
    for folder in (folder_of(name), convert(folder_of(name), tmp_path / "converted")):
        found = logprobs(folder, kv_cache_dtype="fp8", **mesh(1, shards))
        print(np.abs(found - expected).max(), np.abs(unrounded - expected).max())
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(unrounded - expected)


def test_a_quantized_model_reads_only_tensors_that_its_checkpoint_has(folder_of):
    described = ModelSource.open(str(folder_of("awq"))).describe(jnp.dtype("float32"))
    assert {t.name for t in stored_tensors(described)} == read_checkpoint(folder_of("awq"))[
        1
    ].keys()
