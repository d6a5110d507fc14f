"""The processes in which grammars are compiled and followed.

llguidance is native code. Some grammars overflow its stack, and some take all memory or time. So
each grammar has a process of its own, with limits, whose death ends only its own requests. They
are forked from one parent, which has read the vocabulary and has no threads. Each process ends
when its socket is closed.

    to the parent: a Vocabulary            <- None, or why it cannot be read
    to the parent: a socket, many times    <- on that socket, the id of a new process
    to that: (spec, seconds)               <- the keywords that are not enforced, or a refusal
    to that: (ended samples, queries)      <- for each query, its masks or a refusal

A refusal is a `str`.
"""

import json
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from jaxbatch.trees import Tree

MAX_BYTES = 512 << 20  # beyond what the parent holds
# A sample's masks may take this much processor time on average, and this much in a burst.
MASK_SECONDS, BURST_SECONDS = 0.02, 2.0
_TOKEN_SECONDS = 0.001  # for each token that a matcher has to catch up with


class Vocabulary(NamedTuple):
    tokenizer: str  # in the format of tokenizer.json
    num_tokens: int  # of the tokenizer
    vocab_size: int  # of the model
    eos: list[int]
    special_ids: list[int]


class Query(NamedTuple):
    """Asks for the masks of a sample's next token, and of those after its drafts."""

    sample: int  # a number that no other sample has
    new_tokens: list[int]  # since the sample's last query
    tree: Tree
    drafts: tuple[int, ...]


def main() -> None:
    with suppress(EOFError, ConnectionError):  # the engine has left
        _fork_on_request(int(sys.argv[1]))


def _fork_on_request(descriptor: int) -> None:
    from jaxbatch.engine.structured_output.compiler import Compiler

    engine, sockets = Connection(os.dup(descriptor)), socket.socket(fileno=descriptor)
    try:
        compiler = Compiler(engine.recv())
    except ValueError as error:
        return engine.send(f"llguidance cannot read the tokenizer: {error}")
    engine.send(None)
    engine.close()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left as a zombie
    while received := socket.recv_fds(sockets, 1, 1)[1]:
        if os.fork() == 0:
            try:
                sockets.close()
                _confine()
                _serve(compiler, Connection(received[0]))
            finally:
                os._exit(0)
        os.close(received[0])


def _confine() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # the engine reports a crash
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    size = psutil.Process().memory_info().vms + MAX_BYTES
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    with suppress(OSError):  # if the machine runs out of memory, Linux ends this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(compiler: Any, engine: Connection) -> None:
    """Compiles a grammar and answers queries. If either takes too long, a timer kills it."""
    engine.send(os.getpid())
    spec, seconds = engine.recv()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        start, unenforced = compiler.compile(json.loads(spec))
    except (ValueError, RecursionError) as error:
        return engine.send(str(error) or repr(error))
    engine.send(unenforced)
    samples: dict[int, tuple[Any, float]] = {}  # each one's matcher, and the time that it has left
    while True:
        signal.setitimer(signal.ITIMER_PROF, 0)
        ended, queries = engine.recv()
        for sample in ended:
            samples.pop(sample, None)
        for query in queries:
            matcher, seconds = samples.get(query.sample) or (start.deep_copy(), BURST_SECONDS)
            seconds = min(seconds + MASK_SECONDS * (len(query.tree) + 1), BURST_SECONDS)
            seconds += _TOKEN_SECONDS * len(query.new_tokens)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            before = time.process_time()
            try:
                engine.send(compiler.masks(matcher, query))
            except ValueError as error:
                engine.send(str(error))
            samples[query.sample] = matcher, max(seconds - time.process_time() + before, 0)
