"""Fewer and smaller programs, since compiling is most of what a tiny engine costs.

As a program, it is `jaxbatch` with them.
"""

import gc
import os
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest.mock import patch

from jaxbatch.kernels.cpu.page_products import GATHERED
from jaxbatch.kernels.reference.attention import Tiling, XlaAttention
from jaxbatch.runner.platforms import CPU, cpu


@dataclass(frozen=True)
class OneLoop(XlaAttention):
    """The same loop, but one for decodes and chunks alike, as on a GPU."""

    def _shares(self, batch, num_tokens, page_size, group):
        yield batch.query_lens > 0, Tiling.of(min(num_tokens, 2), 32, 128, page_size), GATHERED


@contextmanager
def quick_programs(one_bucket=True, one_loop=True):
    """For the engines that are made meanwhile. False gives what a user's engine has."""
    smallest = 2**30 if one_bucket else cpu.CpuPlatform.smallest_bucket
    with (
        patch.object(CPU, "smallest_bucket", smallest),
        patch.object(cpu, "XlaAttention", OneLoop if one_loop else XlaAttention),
    ):
        yield


def usual_programs():
    return quick_programs(one_bucket=False, one_loop=False)


def tune_process():
    gc.set_threshold(50_000)  # tracing makes millions of objects, and few cycles
    with suppress(AttributeError):  # with more threads than cores, a collective is far quicker so
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if __name__ == "__main__":
    from jaxbatch.entrypoints.cli import main

    tune_process()
    with quick_programs():
        main()
