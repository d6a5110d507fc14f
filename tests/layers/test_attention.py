"""A layer's own scale, soft cap, sinks, window and RoPE, in the plain module and in the engine."""

import jax
import numpy as np

import jaxbatch
from jaxbatch import LLM, load_model
from jaxbatch.layers.context import Context
from jaxbatch.layers.rope import Rope
from jaxbatch.models.families import FAMILIES
from jaxbatch.models.llama import Llama
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import greedy, mesh, prompt_logprobs, run
from tests.support.tiny_models import random_prompt, read_checkpoint, write_checkpoint

SCALE, CAP, WINDOW, FREQUENCIES = 0.6, 1.5, 5, 0.5 ** np.arange(8)
SINKS = np.array([-1, 0, 1, 2.5], np.float32)


class Unusual(Llama):
    """The first layer keeps the defaults, and the model's RoPE."""

    def layer(self, config, index):
        own = {"scale": SCALE, "soft_cap": CAP, "sinks": True, "window": WINDOW}
        own["rope"] = Rope(tuple(FREQUENCIES.tolist()), 1.0, 512)
        attention = jaxbatch.Attention(config, **own if index else {})
        mlp = jaxbatch.GatedMLP(config.hidden_size, config.intermediate_size)
        return jaxbatch.DecoderLayer(config, attention, mlp)


def in_numpy(tensors, x):
    def project(name, x):
        return x @ tensors[f"model.layers.1.self_attn.{name}_proj.weight"].astype(np.float64).T

    def rotated(y):  # each pair of channels is a complex number
        turns = np.exp(1j * np.arange(len(x))[:, None, None] * FREQUENCIES)
        return (y[..., :8] + 1j * y[..., 8:]) * turns

    q, k, v = (project(name, x).reshape(len(x), -1, 16) for name in "qkv")
    q, k, out = rotated(q), rotated(k), np.zeros(q.shape)
    for token, head in np.ndindex(out.shape[:2]):
        seen = slice(max(token - WINDOW + 1, 0), token + 1)
        scores = (k[seen, head // 2] @ q[token, head].conj()).real
        weights = np.exp(CAP * np.tanh(SCALE * scores / CAP))
        out[token, head] = weights @ v[seen, head // 2] / (weights.sum() + np.exp(SINKS[head]))
    return project("o", out.reshape(len(x), -1))


def test_the_module_and_the_engine_follow_a_layers_own_spec(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", Unusual)
    config, tensors = read_checkpoint(tiny_folder("llama"))
    tensors["model.layers.1.self_attn.sinks"] = SINKS
    model = load_model(folder := write_checkpoint(tmp_path, config, tensors))
    x = np.random.default_rng(0).standard_normal((12, 64), np.float32)
    found = jax.jit(lambda m: m.layers[1].self_attn(x, Context.plain(m.ends.rope, len(x))))(model)
    np.testing.assert_allclose(found, in_numpy(tensors, x), rtol=0, atol=1e-5)

    prompt = random_prompt(20)
    logprobs = np.asarray(jax.jit(lambda m: jax.nn.log_softmax(m(np.array(prompt))))(model))
    with LLM(folder, **TINY_OPTIONS | mesh(tensor=2)) as llm:
        (result,) = run(llm, [prompt], greedy(1, prompt_logprobs=0))
    expected = logprobs[np.arange(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(prompt_logprobs(result), expected, rtol=0, atol=1e-4)
