"""GLM-5.3-Flash at its real size, on eight 80 GiB cards that are not there."""

import json
import math
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxbatch.config import EngineConfig
from jaxbatch.kernels.attention import BatchBounds
from jaxbatch.records import Plan
from jaxbatch.runner import setup
from jaxbatch.runner.compilation import on_blocks
from jaxbatch.runner.forward.step import StepShape, step
from jaxbatch.runner.input_batch import pack
from jaxbatch.runner.mesh import AXES
from jaxbatch.runner.mtp import Layout, absorb
from jaxbatch.runner.platforms import GpuPlatform
from jaxbatch.runner.platforms.free_memory import FreeMemory
from jaxbatch.runner.weights.placement import narrowest_blocks, size_of
from tests.support.helpers import mesh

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


@pytest.mark.parametrize(
    ("layout", "bucket"), [(mesh(tensor=8), 4096), (mesh(2, 4), 64), (mesh(1, 4, 2), 512)], ids=str
)
def test_the_real_shape_fits_and_lowers_for_cuda(tmp_path, monkeypatch, layout, bucket):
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
    plan = setup.Setup.of(EngineConfig(model=tmp_path, dtype="bfloat16", **options | layout))
    capacity, sizes, dtype = plan.capacity, plan.mesh.sizes, plan.dtype
    assert (len(plan.model.layers), capacity.max_model_len) == (45, 1 << 20)
    assert 310e9 < sum(math.prod(tensor.shape) for tensor in jax.tree.leaves(plan.model)) < 330e9

    ends, stages = narrowest_blocks(plan.described, sizes)
    pages = stages.pool_shapes(capacity.num_pages, capacity.page_size, dtype, sizes)
    slots = stages.slot_shapes(capacity.num_slots, capacity.max_speculative, dtype, sizes)
    tokens = capacity.num_pages * capacity.page_size
    print(
        f"{layout}: GiB a device: weights {plan.footprint.weight_bytes / GIB:.1f}, "
        f"{capacity.num_slots} slots {size_of(slots) / GIB:.1f}, "
        f"to work in {(plan.footprint.working_bytes - size_of(slots)) / GIB:.1f}, "
        f"pages {size_of(pages) / GIB:.1f} for {tokens} tokens"
    )
    assert plan.footprint.weight_bytes < 45 * GIB  # a byte for each weight, and little twice
    assert tokens >= capacity.max_model_len or sizes.replica > 1

    bounds = BatchBounds(bucket, 64, capacity.page_size, capacity.max_model_len, seated=True)
    blocks = (
        ends,
        stages,
        [paged | slotted for paged, slotted in zip(pages, slots)],
        jax.ShapeDtypeStruct((capacity.buckets[-1], *plan.boundary), dtype),
        np.zeros(64, np.int32),
        None,
        pack([(Plan(),)], bounds)[0, 0],
        jax.ShapeDtypeStruct((64, capacity.max_model_len // capacity.page_size), np.int32),
    )
    static = Layout(plan.attention, capacity.num_pages, StepShape(bounds), plan.slot_shape)
    sharding = NamedSharding(AbstractMesh(sizes, AXES, (AxisType.Auto,) * 3), PartitionSpec(AXES))

    def lower(function, *blocks):
        arrays = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((8 * len(x), *x.shape[1:]), x.dtype), blocks
        )
        traced = on_blocks(function, sharding, donate=(2,)).trace(*arrays)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    tokens = np.zeros(capacity.buckets[-1], np.int32)
    inputs = *blocks[:3], *blocks[6:], blocks[3], tokens, tokens, blocks[4]
    assert "f8E4M3FN" in lower(partial(absorb, layout=static, max_drafts=3), *inputs)
    program = lower(partial(step, **static._asdict()), *blocks)
    assert "f8E4M3FN" in program and "all_reduce" in program and "lapack" not in program
    assert ("collective_permute" in program) == (sizes.stage > 1)
