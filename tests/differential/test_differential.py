"""One of the combinations of `scripts/tools/differential.py`."""

from tests.support.differential.rig import Rig


def test_a_combination_gives_the_results_of_the_plain_engine(tmp_path):
    """Gemma 3 on stages and shards, with drafts, host pages and LoRA."""
    with Rig(tmp_path) as rig:
        counts = rig.check(1363, draws=2)
    assert {"adapted tokens", "draft_tokens", "fetched_bytes"} <= set(counts)
