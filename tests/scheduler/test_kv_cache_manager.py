from jaxbatch import SamplingParams
from jaxbatch.records import Capacity, Request
from jaxbatch.scheduler.kv_cache.manager import KVCacheManager
from jaxbatch.scheduler.request_table import RequestTable
from jaxbatch.scheduler.sequence import SequenceGroup


def test_a_cached_page_leaves_the_cache_before_its_last_holder_overwrites_it():
    kv_cache = KVCacheManager(Capacity(2, 8, 4, 100, (8,)), True, RequestTable(2))
    group = SequenceGroup.of(Request(0, (1, 2), SamplingParams(n=2), 0, 9, frozenset()))
    leader, sibling = group.sequences  # resumed after preemption, each with its own output
    leader.collected += [3, 3, 3]
    sibling.collected += [4, 4, 4]
    assert kv_cache.start(group)
    leader.num_computed = 5
    kv_cache.fork(leader, sibling, 1)
    kv_cache.release(group, leader)
    assert kv_cache.pool.lookup([leader.digest(0, 4)]) == list(sibling.pages)

    assert kv_cache.extend(group, sibling)
    assert kv_cache.pool.lookup([leader.digest(0, 4)]) == []
