from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.matmul import Gating
from jaxbatch.kernels.reference import experts as kernel
from jaxbatch.kernels.reference.experts import Experts, Matrices, mix_experts
from jaxbatch.layers.quantization import QuantMethod
from jaxbatch.layers.quantization.scaled import Scaled

COUNT, WIDTH, INNER, LIMIT = 7, 16, 12, 0.8


@pytest.fixture(params=["looped", "ragged"])
def mix(request, monkeypatch):
    """Each platform's way, on this one."""
    monkeypatch.setattr(kernel, "_grouped", getattr(kernel, f"_{request.param}"))
    monkeypatch.setattr(kernel, "RAGGED_ROWS", 100)
    return jax.jit(lambda *arguments: mix_experts(*arguments))


def case(tokens, active=3, scaled=False):
    """The second of three layers. The others' weights are NaN."""
    rng = np.random.default_rng(tokens)
    stacks = []
    for shape in [(WIDTH, INNER), (WIDTH, INNER), (INNER, WIDTH)]:
        values = np.full((3 * COUNT, *shape), np.nan, np.float32)
        values[COUNT:-COUNT] = rng.normal(0, 0.3, (COUNT, *shape))
        scales = rng.uniform(0.5, 2, (3 * COUNT, 2, 4)).astype(np.float32) if scaled else None
        fp8 = Matrices([values.astype(jnp.float8_e4m3fn), scales], Scaled("fp8", (1, 1)))
        stacks.append(fp8 if scaled else Matrices([values], QuantMethod()))
    x = rng.standard_normal((tokens, WIDTH), np.float32)
    choices = rng.random((tokens, COUNT)).argsort()[:, :active].astype(np.int32)
    shares = rng.random((tokens, active), np.float32)
    return x, choices, shares, Experts(tuple(stacks), COUNT, COUNT, Gating(LIMIT))


def plainly(x, choices, shares, experts, xp=np):
    def matrix(stack, expert):
        values = stack.tensors[0][experts.first + expert].astype(np.float32)
        if len(stack.tensors) == 1:
            return values
        scales = stack.tensors[1][experts.first + expert]
        return values * np.kron(scales, np.ones(np.floor_divide(values.shape, scales.shape)))

    out = 0
    for expert in range(experts.count):
        gate, up, down = (matrix(stack, expert) for stack in experts.stacks)
        opened = xp.minimum(x @ gate, LIMIT)
        y = (opened / (1 + xp.exp(-opened)) * xp.clip(x @ up, -LIMIT, LIMIT)) @ down
        out += (shares * (choices == expert)).sum(1, keepdims=True) * y
    return out


@pytest.mark.parametrize(("tokens", "scaled"), [(1, False), (2, True), (45, True), (150, False)])
def test_each_token_gets_the_clamped_sum_of_its_experts(mix, tokens, scaled):
    arguments = case(tokens, scaled=scaled)
    np.testing.assert_allclose(mix(*arguments), plainly(*arguments), atol=1e-5)


def test_no_token_is_dropped_when_all_choose_one_expert(mix):
    x, choices, shares, experts = case(300, active=1)
    arguments = x, np.full_like(choices, COUNT - 1), shares, experts
    np.testing.assert_allclose(mix(*arguments), plainly(*arguments), atol=1e-5)


@pytest.mark.parametrize("offset", [-COUNT, -3, 4])
def test_choices_of_other_devices_experts_add_nothing(mix, offset):
    x, choices, shares, experts = case(45)
    arguments = x, choices + offset, shares, experts
    np.testing.assert_allclose(mix(*arguments), plainly(*arguments), atol=1e-5)


def test_a_row_that_is_not_finite_reaches_no_other(mix):
    x, choices, shares, experts = case(45)
    expected = np.asarray(mix(x, choices, shares, experts))
    x[3], x[20], shares[30], choices[20] = np.nan, np.inf, np.nan, -1
    found, others = np.asarray(mix(x, choices, shares, experts)), np.r_[:3, 4:20, 21:30, 31:45]
    np.testing.assert_allclose(found[others], expected[others], atol=1e-6)
    assert np.isnan(found[[3, 30]]).all() and not found[20].any()


@pytest.mark.parametrize("tokens", [2, 20])
def test_gradients_equal_those_of_the_plain_form(tokens):
    x, choices, shares, experts = case(tokens)

    def gradients(function):
        def loss(x, shares, stacks):
            return jnp.sum(function(x, choices, shares, replace(experts, stacks=stacks)) ** 2)

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2)))(x, shares, experts.stacks))

    for found, expected in zip(gradients(mix_experts), gradients(lambda *a: plainly(*a, jnp))):
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-4)


def test_a_cpu_runs_only_the_experts_that_are_chosen():
    x, choices, shares, experts = case(151)  # a size that no other test has traced
    rows, gating = [], experts.gating

    def counted(gate, up):
        jax.debug.callback(lambda: rows.append(len(gate)))
        return gating(gate, up)

    experts = replace(experts, gating=counted)
    for tokens, products in [(151, COUNT), (1, 3), (0, 0)]:
        choices[tokens:], rows[:] = -1, []
        jax.block_until_ready(jax.jit(mix_experts)(x, choices, shares, experts))
        jax.effects_barrier()
        assert len(rows) == products and sum(rows) <= 2 * 3 * tokens
