"""Two choices for a pipeline over links: each host's layers, and the micro-batches in flight."""

import math
import statistics
from collections import deque
from itertools import accumulate, pairwise

from jaxbatch.distributed.pipeline.worker import Report
from jaxbatch.errors import InputError

MOST_MICRO_BATCHES = 32
# Each further micro-batch makes all smaller, and reads the weights once more. So a gap of less
# than this share of a step is left unfilled.
_GAP = 0.25
# But where a link is the slowest part, the hosts have time to spare, and it must never run dry.
_RESERVE = 0.5


def split_layers(
    layer_costs: list[int],
    head_cost: int,
    meshes: list[tuple[int, int]],  # each host's stages and shards
    given: list[int] | None,
) -> list[range]:
    """Each host gets a share of the cost that follows its devices, and a layer for each stage.
    The last runs the head."""
    num_layers, num_hosts = len(layer_costs), len(meshes)
    stages, devices = [count for count, _ in meshes], list(map(math.prod, meshes))
    if given is not None:
        if len(given) != num_hosts or sum(given) != num_layers or min(given) < 1:
            raise InputError(
                f"layers_per_host={given} must be {num_hosts} positive numbers, for this host and "
                f"each worker, that add up to the model's {num_layers} layers"
            )
        return [range(*pair) for pair in pairwise(accumulate(given, initial=0))]
    if num_hosts > num_layers:
        raise InputError(f"{num_layers} layers are enough for {num_layers - 1} workers at most")
    if sum(stages) > num_layers:
        raise InputError(
            f"the sum of the hosts' pipeline_parallel_size, {stages}, exceeds the model's "
            f"{num_layers} layers: use fewer stages or workers"
        )
    before = list(accumulate(layer_costs, initial=0))
    ends = [0]
    for host, share in enumerate(accumulate(devices[:-1]), 1):
        target = (before[-1] + head_cost) * share / sum(devices)
        choices = range(ends[-1] + stages[host - 1], num_layers - sum(stages[host:]) + 1)
        ends.append(min((abs(before[end] - target), end) for end in choices)[1])
    return [range(*pair) for pair in pairwise([*ends, num_layers])]


class Depth:
    """Estimates how many micro-batches in flight keep the slowest host or link busy."""

    def __init__(self, num_stages: int) -> None:
        self.value = self._least = num_stages
        self._ratios: deque[float] = deque(maxlen=9)
        self._compilations: list[int] = []

    def observe(self, reports: list[Report]) -> None:
        before, self._compilations = self._compilations, [r.compilations for r in reports]
        if before != self._compilations:  # the times include a compilation
            return
        way_round = sum(r.step * r.num_stages + r.wire + r.delay for r in reports)
        step, wire = max(1, *(r.step for r in reports)), max(r.wire for r in reports)
        self._ratios.append(way_round / wire + _RESERVE if wire > step else way_round / step - _GAP)
        wanted = math.ceil(statistics.median(self._ratios))
        self.value = max(self._least, min(wanted, MOST_MICRO_BATCHES))
