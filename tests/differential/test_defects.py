"""The drawn traffic must expose a defect that is planted in the engine."""

import pytest

from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from tests.support.differential.combinations import Combination
from tests.support.differential.comparison import compare
from tests.support.differential.requests import draw_requests, play
from tests.support.differential.rig import Rig

OPTIONS = {
    "workers": [],
    "prefill_workers": [],
    "speculative_config": {"method": "ngram", "tree": [2, 1], "adaptive": False},
    "enable_prefix_caching": False,  # so that no spoilt page outlives its request
    "page_size": 4,
    "num_pages": 24,
    "num_host_pages": 96,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 24,
    "logprobs_mode": "raw_logprobs",
}
COMBINATION = Combination("llama", OPTIONS, all_buckets=False, time_slice=4, usual_programs=False)


def test_the_loss_of_any_kind_of_page_move_is_noticed(tmp_path):
    take_moves = KVCacheManager.take_moves

    def check(llm, times):
        for draw in range(times):
            requests = draw_requests(draw)
            compare(rig.plain(COMBINATION), requests, play(llm, requests))

    def without(way):
        return lambda self: tuple(move for move in take_moves(self) if move.kind != way)

    with Rig(tmp_path) as rig, rig.engine(COMBINATION) as llm:
        for way in ("copy", "copy_token", "swap_in"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(KVCacheManager, "take_moves", without(way))
                with pytest.raises(AssertionError, match="in request"):
                    check(llm, times=30)
            check(llm, times=1)
