"""Projections of one input that a GPU cannot all merge."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.loader.sharding import Place
from jaxbatch.loader.source import ModelSource
from jaxbatch.runner.platforms import GPU


def test_the_leading_projections_are_merged_and_the_last_follows_them(tiny_folder):
    model = ModelSource.of(EngineConfig(model=tiny_folder("qwen2"))).describe(jnp.float32, False)
    attention, rng = model.layers[0].self_attn, np.random.default_rng(0)
    attention.v_proj.bias = None  # unlike the two before it
    held = GPU.lay_out(attention, Place(1, 1, 1), None)
    queries, keys = held.merged.widths
    shapes = 4, queries + keys, (queries + keys, 4), (keys, 4)
    x, bias, merged, values = (rng.random(shape, np.float32) for shape in shapes)
    held = jax.tree.structure(held).unflatten([bias, merged, None, values])
    expected = *np.split(merged @ x + bias, [queries]), values @ x
    for found, own in zip(held._project_input(x), expected, strict=True):
        np.testing.assert_allclose(found, own, rtol=1e-6)
