"""A few of the combinations of `scripts/tools/differential.py`."""

import pytest

from tests.support.differential.rig import Rig


@pytest.mark.parametrize(
    ("seed", "exercised"),
    [
        # Mixtral: replicas, spread experts, a link, a tree of n-grams, host memory, LoRA
        (
            140,
            {"refusals", "accepted_tokens", "fetched_bytes", "link_raw_bytes"}
            | {"updates in flight", "adapted tokens", "routed tokens"},
        ),
        # Llama: stages, shards, hand-off, a draft model, LoRA
        (62, {"handed_off_tokens", "adapted tokens"}),
    ],
)
def test_a_combination_gives_the_results_of_the_plain_engine(tmp_path, seed, exercised):
    with Rig(tmp_path) as rig:
        counts = rig.check(seed, draws=2)
    assert {"tokens", "prefix_hit_tokens", "draft_tokens", *exercised} <= set(counts)
