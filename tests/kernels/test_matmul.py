import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.kernels.cpu.matmul import streamed
from jaxbatch.kernels.matmul import project, project_by_output, project_on_rows

RNG = np.random.default_rng(0)
MATRIX = RNG.standard_normal((5000, 512)).astype(jnp.bfloat16)  # its tiles do not divide it


def test_narrow_weights_in_tiles_give_a_float32_product():
    x = RNG.standard_normal((2, 3, 5000), np.float32)
    np.testing.assert_allclose(project(x, MATRIX), x @ MATRIX.astype(np.float64), atol=1e-3)


@pytest.mark.parametrize("rows", [3, 65])
def test_a_tall_table_gives_a_float32_product(rows):
    x = RNG.standard_normal((rows, 512), np.float32)
    expected = x @ MATRIX.astype(np.float64).T
    np.testing.assert_allclose(project_on_rows(x, MATRIX), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("leading", "widths"),
    [((1,), [4999]), ((2, 3), [576, 192, 192]), ((5,), [70, 10, 10]), ((65,), [5000, 8])],
)
def test_matrices_held_by_output_give_float32_products(leading, widths):
    x = RNG.standard_normal((*leading, 512), np.float32)
    matrices = [np.roll(MATRIX, i, 0)[:width] for i, width in enumerate(widths)]
    for found, matrix in zip(jax.jit(project_by_output)(x, matrices), matrices, strict=True):
        np.testing.assert_allclose(found, x @ matrix.astype(np.float64).T, atol=2e-4)


def test_a_row_that_is_not_finite_spoils_no_other():
    x = RNG.standard_normal((6, 512), np.float32)
    x[1, 7], x[4, 0] = np.nan, np.inf
    (found,) = jax.jit(streamed)(x, [MATRIX])
    assert np.isfinite(found).all(1).tolist() == [True, False, True, True, False, True]


def test_few_rows_make_no_widened_copy_of_a_cpus_matrix():
    operands = jax.device_put((np.ones((8, 512), np.float32), [MATRIX]), jax.devices("cpu")[0])
    memory = jax.jit(project_by_output).lower(*operands).compile().memory_analysis()
    assert memory.temp_size_in_bytes < MATRIX.nbytes / 4
