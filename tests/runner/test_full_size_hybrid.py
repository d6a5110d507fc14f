"""GLM-5.3-Flash at its real size, on eight 80 GiB cards that are not there."""

import json
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxbatch.config import EngineConfig
from jaxbatch.runner import setup
from jaxbatch.runner.input_batch import BatchShape
from jaxbatch.runner.mesh import AXES
from jaxbatch.runner.mtp import draft_extend
from jaxbatch.runner.platforms import GpuPlatform
from jaxbatch.runner.platforms.free_memory import FreeMemory
from jaxbatch.runner.weights.placement import size_of
from tests.support.helpers import mesh
from tests.support.lowering import forward_blocks, trace

GIB = 2**30
CONFIG = {
    "model_type": "glm5_next",
    "text_config": {"index_kpool": 4, "num_nextn_predict_layers": 1, "dtype": "bfloat16"},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


CARD = SimpleNamespace(platform="gpu")


def cards(config, candidates, model, num_layers):
    sizes = config.data_parallel_size, config.pipeline_parallel_size, config.tensor_parallel_size
    return SimpleNamespace(
        sizes=setup.Place(*sizes), device=CARD, local={setup.Place(0, 0, 0): CARD}
    )


def plan_for(tmp_path, monkeypatch, layout):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(setup, "choose_mesh", cards)
    monkeypatch.setattr(setup, "candidate_devices", lambda config: [CARD])
    monkeypatch.setattr(GpuPlatform, "free_memory", lambda *_: FreeMemory("", *[80 * GIB] * 3))
    options = {
        "load_format": "dummy",
        "max_num_seqs": 64,
        "unroll_layers": False,
        "enable_expert_parallel": True,
    }
    options |= {"speculative_config": {"method": "mtp"}}
    return setup.Setup.of(EngineConfig(model=tmp_path, dtype="bfloat16", **options | layout))


@pytest.mark.parametrize(
    ("layout", "least_tokens"),
    [(mesh(tensor=8), 1 << 20), (mesh(2, 4), 1 << 20), (mesh(1, 4, 2), 1 << 19)],
    ids=str,
)
def test_the_real_shape_fits(tmp_path, monkeypatch, layout, least_tokens):
    plan = plan_for(tmp_path, monkeypatch, layout)
    capacity, sizes, dtype = plan.capacity, plan.mesh.sizes, plan.dtype
    assert (len(plan.model.layers), capacity.max_model_len) == (45, 1 << 20)
    assert 310e9 < sum(math.prod(tensor.shape) for tensor in jax.tree.leaves(plan.model)) < 330e9

    stages = plan.described[1]
    pages = stages.pool_shapes(capacity.num_pages, capacity.page_size, dtype, sizes)
    slots = stages.state_shapes(capacity.num_states, capacity.max_speculative, dtype, sizes)
    tokens = capacity.num_pages * capacity.page_size
    print(
        f"{layout}: GiB a device: weights {plan.footprint.weight_bytes / GIB:.1f}, "
        f"{capacity.num_states} slots {size_of(slots) / GIB:.1f}, "
        f"to work in {(plan.footprint.working_bytes - size_of(slots)) / GIB:.1f}, "
        f"pages {size_of(pages) / GIB:.1f} for {tokens} tokens"
    )
    assert plan.footprint.weight_bytes < 45 * GIB  # a byte for each weight, and little twice
    assert tokens >= least_tokens


def test_the_real_shape_lowers_for_cuda(tmp_path, monkeypatch):
    plan = plan_for(tmp_path, monkeypatch, mesh(2, 4))
    capacity, sizes = plan.capacity, plan.mesh.sizes
    sharding = NamedSharding(AbstractMesh(sizes, AXES, (AxisType.Auto,) * 3), PartitionSpec(AXES))
    blocks = forward_blocks(plan, shape := BatchShape(capacity, 4096))

    def lower(*arguments):
        traced = trace(plan, shape, sharding, *arguments)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    sampled = np.zeros((sizes.replica, capacity.max_sampled), np.int32)
    assert "f8E4M3FN" in lower(
        draft_extend, (*blocks[:3], blocks[4], blocks[7], blocks[3], sampled)
    )
    program = lower()
    assert "f8E4M3FN" in program and "all_reduce" in program and "lapack" not in program
    assert "collective_permute" in program
