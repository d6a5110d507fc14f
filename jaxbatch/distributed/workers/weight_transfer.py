"""New weights for workers. An update is a session of its own, so no work is under way in it.

    engine                             worker
    hello, configure, as ever
    update                        ->
                                  <-   wanted {names}
    tensor {name}, in pieces      ->
    load                          ->
                                  <-   loaded, beside the old weights
    commit                        ->
                                  <-   committed

If the link ends before `commit`, the worker keeps the old weights.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import jax
import numpy as np

from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link
from jaxbatch.distributed.workers.rejoining import Rejoining
from jaxbatch.distributed.workers.remote import Remote
from jaxbatch.errors import EngineError, LinkError
from jaxbatch.runner.forward.stages import tensors_of
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.weights.updates import ModelArrays, NewWeights

_PIECE_BYTES = 1 << 25


@contextmanager
def replacing(hosts: Rejoining, new: NewWeights) -> Iterator[Callable[[], None]]:
    """Sends the workers new weights, and yields the call that makes them switch over."""
    group, version = hosts.group, secrets.token_hex(8)
    with hosts.suspended(), ExitStack() as links:
        remotes = group.dialer.dial(group.asked, group.timeout)
        for remote in remotes:
            links.callback(remote.link.close, 1)
        group.configure(remotes, version)
        for remote in remotes:
            _send_weights(remote, new)
        for remote in remotes:
            remote.expect("loaded")

        def commit() -> None:
            group.version = version  # a worker that is lost now cannot rejoin without it
            lost = []
            for remote in remotes:
                try:
                    remote.send("commit")
                    remote.expect("committed")
                except (LinkError, EngineError) as error:
                    lost.append(str(error))
            if lost:
                raise LinkError("; ".join(lost))

        yield commit


def _send_weights(remote: Remote, new: NewWeights) -> None:
    remote.send("update")
    for name, array in new.on_host(remote.expect("wanted")["names"]):
        for piece in np.array_split(array, min(-(-array.nbytes // _PIECE_BYTES), len(array))):
            remote.link.send(Message("tensor", {"name": name}, [piece]))
    remote.send("load")


def receive_weights(runner: ModelRunner, link: Link, on_commit: Callable[[], None]) -> None:
    """Takes new weights on a worker, once it has received `update`."""
    leaves = jax.tree.leaves(runner.setup.described)
    pieces: dict[str, list[np.ndarray]] = {t.name: [] for leaf in leaves for t in tensors_of(leaf)}
    link.send(Message("wanted", {"names": list(pieces)}))
    while (message := link.receive()).kind == "tensor":
        pieces[message.fields["name"]] += message.arrays
    weights = ModelArrays({name: np.concatenate(pieces.pop(name)) for name in list(pieces)})
    weights.inspect()
    with runner.replacing(weights) as commit:
        link.send(Message("loaded", {}))
        link.receive()
        commit()
        on_commit()
    link.send(Message("committed", {}))
