"""Builds the engine's parts, and hands checked requests to the step loop."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jaxbatch.config import EngineConfig
from jaxbatch.engine.detokenizer import TokenBytes
from jaxbatch.engine.handle import Channel, RequestHandle
from jaxbatch.engine.loop import StepLoop
from jaxbatch.engine.requests import CheckedRequest, RequestChecker
from jaxbatch.engine.text import Tokenizer
from jaxbatch.engine.transcript import Transcript
from jaxbatch.runtime.runtime import Runtime
from jaxbatch.runtime.setup import Setup
from jaxbatch.scheduler.scheduler import Scheduler


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        setup = Setup.of(config)
        source, capacity = setup.source, setup.capacity
        vocab_size, eos = source.config.vocab_size, source.eos_token_ids()
        tokenizer = self._token_bytes = None
        if not config.skip_tokenizer_init:
            tokenizer = Tokenizer(source.folder.path, capacity.max_model_len)
            self._token_bytes = TokenBytes(tokenizer)
            eos |= {token for token in [tokenizer.inner.eos_token_id] if token in range(vocab_size)}
        self.checker = RequestChecker(capacity, vocab_size, config.max_logprobs, eos, tokenizer)
        self.loop = StepLoop(
            Scheduler(capacity, config.enable_prefix_caching), Runtime(setup, config)
        )
        self._seed = config.seed
        self._num_submitted = 0
        self._lock = threading.Lock()

    def submit(self, request: CheckedRequest) -> RequestHandle:
        channels = self._open([request])
        self.loop.submit(channels)
        return RequestHandle(channels[0], self.loop.abort)

    @contextmanager
    def running(self, requests: list[CheckedRequest]) -> Iterator[list[RequestHandle]]:
        """Submit requests together. However the block is left, they have ended afterwards."""
        channels, patience = self._open(requests), None
        try:
            self.loop.submit(channels)
            yield [RequestHandle(channel, self.loop.abort) for channel in channels]
        except GeneratorExit:
            # The garbage collector may be closing a dropped stream, where the loop cannot go on.
            patience = 0 if self.loop.in_own_thread() else 2.0
            raise
        finally:
            for channel in self.loop.abort(*(c.transcript.request.id for c in channels)):
                channel.closed.wait(patience)

    def _open(self, requests: list[CheckedRequest]) -> list[Channel]:
        with self._lock:
            first = self._num_submitted
            self._num_submitted += len(requests)
        return [
            Channel(Transcript(r.numbered(number, self._seed), r.text, self._token_bytes))
            for number, r in enumerate(requests, first)
        ]
