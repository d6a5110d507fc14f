"""The size of the pool on a card, from what JAX's allocator and CUDA's driver report."""

import ctypes
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import psutil
import pytest

from jaxbatch import EngineError, InputError
from jaxbatch.config import EngineConfig
from jaxbatch.layers.axes import Axis
from jaxbatch.layers.backend import Recurrent
from jaxbatch.loader.sharding import Place
from jaxbatch.records import Capacity
from jaxbatch.runner import memory
from jaxbatch.runner.platforms import GPU
from jaxbatch.runner.platforms.free_memory import FreeMemory

GIB, PAGE = 2**30, 2**23


class Driver:
    """libcuda, for cards of 80 GiB. A context is its card's number, plus one."""

    def __init__(self, *free):
        self.free, self.current, self.retained = free, [], 0

    def cuDeviceGet(self, card, number):
        card[0] = number
        return 101 * (number >= len(self.free))

    def cuDevicePrimaryCtxRetain(self, context, card):
        context[0], self.retained = card.value + 1, self.retained + 1

    def cuCtxPushCurrent_v2(self, context):
        self.current.append(context.value - 1)

    def cuMemGetInfo_v2(self, free, total):
        free[0], total[0] = self.free[self.current[-1]] * GIB, 80 * GIB

    def cuCtxPopCurrent_v2(self, context):
        self.current.pop()

    def cuDevicePrimaryCtxRelease_v2(self, card):
        self.retained -= 1


@pytest.fixture
def free_on(monkeypatch):
    """From JAX's statistics and the driver's free memory of each card, all in GiB."""
    monkeypatch.setattr(jax, "device_put", lambda array, device: jnp.zeros(()))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: pytest.fail("it read the host's memory"))

    def free_on(stats, *driver_free, num_cards=None):
        driver, stats = Driver(*driver_free), stats and {k: v * GIB for k, v in stats.items()}
        monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
        cards = [
            SimpleNamespace(platform="gpu", memory_stats=lambda: stats, local_hardware_id=number)
            for number in range(num_cards or len(driver_free))
        ]
        free = GPU.free_memory(cards)
        assert (driver.current, driver.retained, free.card) == ([], 0, 80 * GIB)
        return free.total / GIB, free.in_one_piece / GIB

    return free_on


def allocator(limit, reserved, in_use, **more):
    return {"bytes_limit": limit, "pool_bytes": reserved, "bytes_in_use": in_use} | more


CASES = {  # JAX's statistics, what the driver has free, and what the engine may count on
    "a fixed pool": (allocator(60, 60, 0), 19, (60, 60)),
    "a pool that grows": (allocator(80, 60, 0), 19, (79, 60)),
    "a trainer in the pool": (allocator(80, 60, 50), 19, (29, 19)),
    "a trainer that leaves gaps": (
        allocator(60, 60, 20, largest_free_block_bytes=15),
        19,
        (40, 15),
    ),
    "another process": (allocator(80, 60, 0), 2, (62, 60)),
    "another process, and no preallocation": (allocator(60, 0, 0), 30, (30, 30)),
    "an allocator with no pool": (None, 45, (45, 45)),
}


@pytest.mark.parametrize("name", CASES)
def test_free_memory_is_what_jax_has_spare_and_can_still_take(free_on, name):
    stats, driver_free, expected = CASES[name]
    assert free_on(stats, driver_free) == expected


@pytest.mark.parametrize(("preallocates", "expected"), [("true", 50), ("false", 19)])
def test_cudas_own_pool_is_counted_though_jax_does_not_report_it(
    free_on, monkeypatch, preallocates, expected
):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocates)
    assert free_on({"bytes_limit": 60, "bytes_in_use": 10}, 19) == (expected, expected)


def test_the_fullest_card_counts(free_on):
    assert free_on(None, 70, 20, 50) == (20, 20)


def test_a_failure_of_the_driver_is_an_error(free_on):
    with pytest.raises(EngineError, match="cuDeviceGet gave 101"):
        free_on(None, 70, num_cards=2)


def pool_gib(total, in_one_piece, weights=16, states=0, **options):
    free = FreeMemory("a card", int(total * GIB), int(in_one_piece * GIB), 80 * GIB)
    capacity, footprint = (
        Capacity(256, 0, 64, 8192, (8,)),
        memory.Footprint(weights * GIB, (1 + states) * GIB, PAGE, 0, states * GIB),
    )
    config = EngineConfig(model="any", **options)
    return memory.choose_num_pages(config, capacity, footprint, free, GPU).num_pages * PAGE / GIB


def test_the_default_pool_fills_free_memory_and_ignores_its_wavering():
    assert pool_gib(60.5, 60) == pool_gib(60.45, 60)
    assert 0.93 * 37 < pool_gib(60, 60) <= 0.9 * 60 - 17


def test_the_pool_fits_in_one_piece():
    assert pool_gib(60, 20) == 20
    with pytest.raises(InputError, match=r"60.0 GiB that are free \(20.0 GiB in one piece\)"):
        pool_gib(60, 20, num_pages=30 * GIB // PAGE)


def test_the_default_stays_within_xlas_share_of_the_card_unless_that_costs_half_the_pool():
    assert 0.75 * 80 < 16 + pool_gib(79, 60) < 0.8 * 80
    assert pool_gib(79, 60, num_pages=54 * GIB // PAGE) == 54
    assert pool_gib(79, 60, weights=62) == 8  # of 0.9 * 79 - 63


def test_recurrent_state_counts_towards_xlas_share_and_a_refusal_names_it():
    assert 0.75 * 80 < 16 + 20 + pool_gib(79, 60, states=20) < 0.8 * 80
    with pytest.raises(InputError, match=r"60.0 GiB of it the recurrent state of max_num_seqs=256"):
        pool_gib(79, 60, states=60)


@pytest.mark.parametrize(("shards", "rows"), [(1, 64), (2, 128), (8, 256)])
def test_a_large_recurrent_state_lowers_the_default_number_of_rows(shards, rows):
    """Qwen3.5-27B's 144 MiB would take 36 GiB in 256 rows."""
    state = {"matrix": Recurrent((Axis("heads", 48), 128, 128))}
    layers = [SimpleNamespace(slot_state=lambda: state)] * 48
    assert memory.default_num_rows(256, layers, Place(stage=1, shard=shards, replica=1)) == rows
