"""MLA's back ends in a model without recurrent state: the engine against the plain module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch
from jaxbatch import LLM, load_model
from jaxbatch.errors import InputError
from jaxbatch.kernels.reference.sparse_attention import Probe
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.backend import SelfAttention
from jaxbatch.layers.latent_backends import DenseMLA, PoolSelection, SparseMLA, latent_spec
from jaxbatch.layers.linear import Linear
from jaxbatch.models.families import FAMILIES
from jaxbatch.models.llama import Llama
from tests.conftest import TINY_OPTIONS
from tests.support.helpers import greedy, mesh, prompt_logprobs, run
from tests.support.tiny_models import random_prompt

HEADS, WIDTH, VALUES, SCALE, CHOSEN = 4, 16, 12, 0.4, 6
SPEC = latent_spec(HEADS, WIDTH, VALUES, SCALE)
DENSE, SPARSE = DenseMLA(SPEC), SparseMLA(SPEC, 1, CHOSEN)
SELECTION = PoolSelection(WIDTH, 1, CHOSEN)


class Latent(SelfAttention):
    """On a tiny Llama's weights."""

    def __init__(self, is_sparse):
        self.is_sparse, heads = is_sparse, Axis("heads", HEADS, WIDTH)
        self.q_proj, self.o_proj = Linear(64, heads, False), Linear(heads, 64, False)
        self.k_proj, self.v_proj = Linear(64, 32, False), Linear(64, 32, False)

    def backends(self):
        return (SPARSE, SELECTION) if self.is_sparse else (DENSE,)

    def __call__(self, x, context):
        queries, probes = (p(x).reshape(len(x), -1, WIDTH) for p in (self.q_proj, self.v_proj))
        latents, keys = jnp.split(self.k_proj(x), 2, -1)
        if self.is_sparse:
            chosen = context.attend(SELECTION, Probe(probes, x[:, :2]), keys)
            out = context.attend(SPARSE, queries, latents, chosen)
        else:
            out = context.attend(DENSE, queries, latents)
        out = jnp.pad(out, ((0, 0), (0, 0), (0, WIDTH - VALUES)))
        return self.o_proj(out.reshape(len(x), -1), context)


class DenseThenSparse(Llama):
    def layer(self, config, index):
        mlp = jaxbatch.GatedMLP(config.hidden_size, config.intermediate_size)
        return jaxbatch.DecoderLayer(config, Latent(is_sparse=index > 0), mlp)


@pytest.fixture
def folder(tiny_folder, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", DenseThenSparse)
    return tiny_folder("llama")


def test_the_engine_agrees_with_the_plain_forms(folder):
    prompt = random_prompt(40)
    logits = jax.jit(lambda model: model(np.array(prompt)))(load_model(folder))
    with LLM(folder, **TINY_OPTIONS | mesh(tensor=2)) as llm:
        (result,) = run(llm, [prompt], greedy(1, prompt_logprobs=0))
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(prompt_logprobs(result), expected, rtol=0, atol=1e-4)


def test_sparse_layers_refuse_drafts_that_branch(folder):
    with pytest.raises(InputError, match="sparse layers can follow only a chain"):
        LLM(folder, **TINY_OPTIONS, speculative_config={"method": "ngram", "tree": [2, 1]})
