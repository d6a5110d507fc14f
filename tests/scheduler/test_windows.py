"""The second KV cache group. `test_scheduler.py` runs random traffic through it."""

import json

import pytest

from jaxbatch.config import EngineConfig
from jaxbatch.runner.setup import Setup
from tests.scheduler.simulation import Simulation


def most_pages_held(simulation):
    """Of each group, after any step."""
    cache, held = simulation.scheduler.replicas[0].kv_cache, []
    while simulation.scheduler.groups:
        simulation.step()
        held.append((cache.pool.num_held, cache.windows.pool.num_held))
    return tuple(map(max, zip(*held)))


def test_a_long_sequence_holds_only_the_pages_that_its_window_touches():
    simulation = Simulation(pages=40, page_size=4, buckets=(1, 8), window=9, window_pages=40)
    simulation.add(range(80), 41)
    assert most_pages_held(simulation) == (30, 3)


@pytest.mark.parametrize(("window_pages", "hits"), [(40, 20), (4, 0)])
def test_a_prefix_is_reused_only_while_its_last_window_is_cached(window_pages, hits):
    sizes = {"pages": 40, "page_size": 4, "buckets": (1, 8), "window": 9}
    simulation = Simulation(**sizes, window_pages=window_pages)
    for prompt in (range(60), [*range(20), 99]):
        simulation.add(prompt, 2)
        simulation.drain()
    assert simulation.scheduler.stats()["prefix_hit_tokens"] == hits


@pytest.mark.parametrize(
    "shape",
    [
        {"model_type": "gemma3_text", "num_hidden_layers": 62, "num_key_value_heads": 16}
        | {"num_attention_heads": 32, "head_dim": 128},
        {"model_type": "gemma4_text", "num_hidden_layers": 30, "num_key_value_heads": 8}
        | {"num_attention_heads": 16, "head_dim": 256, "global_head_dim": 512}
        | {"num_global_key_value_heads": 2, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0},
    ],
    ids=["gemma-3-27b", "gemma-4-26b"],
)
def test_gemma_holds_under_a_quarter_of_its_kv_at_32768_tokens(tmp_path, shape):
    """Five layers in six have a window. The sequence is in the middle of its largest chunk."""
    values = {"sliding_window": 1024, "max_position_embeddings": 131072} | shape
    (tmp_path / "config.json").write_text(json.dumps(values))
    config = EngineConfig(model=str(tmp_path), load_format="dummy", max_num_batched_tokens=2048)
    setup = Setup.of(config, absent=True)
    capacity, footprint = setup.capacity, setup.footprint
    pages, window_pages = 32768 // capacity.page_size, capacity.window_span + capacity.chunk_pages
    freed = (pages - window_pages) * footprint.window_bytes
    print(share := 1 - freed / (pages * footprint.page_bytes))
    assert share < 0.25
