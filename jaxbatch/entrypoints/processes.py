"""Under `jax.distributed` every process runs the same command, and process 0 does its work."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from jaxbatch.config import EngineConfig
from jaxbatch.errors import EngineError
from jaxbatch.llm import LLM


@contextmanager
def on_process_0(config: EngineConfig) -> Iterator[bool]:
    """Whether this is it. If the block fails there, it fails on all, and none loads the model."""
    from jaxbatch.distributed.cluster import join_cluster  # imports JAX

    if (cluster := join_cluster(config)) is None:
        yield True
        return
    with closing(cluster), cluster.failing_together():
        yield cluster.index == 0
        cluster.gather(None)


def follow(llm: LLM) -> None:
    """On the others: computes until process 0 has closed its engine. Raises if that has failed."""
    from jaxbatch.engine.cluster.follower import Follower

    follower = llm._engine.loop
    assert isinstance(follower, Follower)
    follower.close()
    if follower.failure:
        raise EngineError(str(follower.failure)) from follower.failure
