"""Checks a module's gradient against the change of its loss, with a single program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def logprobs_of(model, tokens):
    """Of each token but the first, given those before it."""
    logprobs = jax.nn.log_softmax(model(tokens)[..., :-1, :])
    return jnp.take_along_axis(logprobs, tokens[..., 1:, None], axis=-1)[..., 0]


def logprobs_and_checked_gradients(model, tokens):
    """A small step against the gradient must lower the loss by as much as the gradient says."""

    def loss(model, counted):
        return -(picked := logprobs_of(model, tokens)).mean(where=counted), picked

    step, model = jax.jit(jax.value_and_grad(loss, has_aux=True)), jax.device_get(model)
    positions = np.arange(tokens.shape[-1] - 1)
    # Among many tokens, the step would make one choose other experts or keys, and the loss jump.
    (before, _), gradients = jax.device_get(step(model, positions < 12))
    rate = 1e-3 / sum(float(np.square(g).sum()) for g in jax.tree.leaves(gradients))
    (after, _), _ = step(jax.tree.map(lambda w, g: w - rate * g, model, gradients), positions < 12)
    fall = before - float(after)
    assert fall == pytest.approx(1e-3, rel=0.05), fall
    (_, picked), gradients = jax.device_get(step(model, positions >= 0))
    return picked, gradients
