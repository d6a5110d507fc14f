from jaxbatch import SamplingParams
from jaxbatch.plan import Capacity, Request
from jaxbatch.scheduler.groups import Group
from jaxbatch.scheduler.reservations import Reservations


def test_a_cached_page_leaves_the_cache_before_its_last_holder_overwrites_it():
    reservations = Reservations(Capacity(2, 8, 4, 100, (8,)), prefix_caching=True)
    group = Group.of(Request(0, (1, 2), SamplingParams(n=2), 0, 9, frozenset()))
    leader, sibling = group.sequences  # resumed after preemption, each with its own output
    leader.tokens += [3, 3, 3]
    sibling.tokens += [4, 4, 4]
    assert reservations.start(group)
    reservations.seat(group)
    leader.num_computed = 5
    reservations.fork(leader, sibling, 1)
    reservations.release(group, leader)
    assert reservations.pool.lookup([leader.digest(0, 4)]) == list(sibling.pages)

    assert reservations.extend(group, sibling)
    assert reservations.pool.lookup([leader.digest(0, 4)]) == []
