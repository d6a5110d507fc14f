from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxbatch import InputError
from jaxbatch.kernels import attention_hopper
from jaxbatch.kernels.attention_xla import StaticXlaAttention, XlaAttention
from jaxbatch.runtime.attention_choice import HeadShape, choose_attention

BF16, SHAPE = jnp.dtype("bfloat16"), HeadShape(2, 1, 64)


def gpu(capability):
    return SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="a card")


@pytest.fixture
def use_kernel(monkeypatch):
    """Stands a function of the right output in for the kernel, and the host in for the card."""
    monkeypatch.setattr(jax, "device_put", lambda arrays, device: arrays)

    def use(alter):
        class Kernel(XlaAttention):
            name = "hopper"

            def __call__(self, *args):
                return alter(super().__call__(*args))

        monkeypatch.setattr(attention_hopper, "HopperAttention", Kernel)

    return use


def test_auto_takes_a_kernel_that_agrees(use_kernel):
    use_kernel(lambda out: out)
    assert choose_attention("auto", gpu("9.0"), BF16, SHAPE, 64).name == "hopper"
    assert choose_attention("xla", gpu("9.0"), BF16, SHAPE, 64) == StaticXlaAttention()


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda out: out.at[1].add(0.1), "differs"),
        (lambda out: out * jnp.nan, "differs from XLA's by nan"),
        (lambda out: 1 / 0, "division by zero"),
    ],
)
def test_auto_warns_and_falls_back_from_a_broken_kernel(use_kernel, alter, reason):
    use_kernel(alter)
    with pytest.warns(UserWarning, match=f"{reason}.*falling back"):
        assert choose_attention("auto", gpu("9.0"), BF16, SHAPE, 64) == StaticXlaAttention()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((gpu("8.0"), BF16, SHAPE, 64), "capability 9.0"),
        ((gpu("9.0"), jnp.dtype("float32"), SHAPE, 64), "not float32"),
        ((gpu("9.0"), BF16, HeadShape(2, 1, 96), 64), "not 96"),
        ((gpu("9.0"), BF16, SHAPE, 24), "not 24"),
    ],
)
def test_what_the_kernel_cannot_serve_warns_or_is_refused(arguments, reason):
    with pytest.warns(UserWarning, match=reason):
        assert choose_attention("auto", *arguments) == StaticXlaAttention()
    with pytest.raises(InputError, match=reason):
        choose_attention("hopper", *arguments)
