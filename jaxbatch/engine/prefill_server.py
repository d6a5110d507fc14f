"""A worker that computes prompts, with a scheduler of its own, and streams their pages back."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.kv_transfer import KVSender
from jaxbatch.distributed.protocol import decode_request, encode_results
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link
from jaxbatch.engine.core import EngineCore
from jaxbatch.engine.loop import EngineLoop
from jaxbatch.engine.output.collector import OutputCollector
from jaxbatch.records import ModelRunnerOutput, Request
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.scheduler.scheduler import Scheduler

Fail = Callable[[BaseException], None]


class Reply(OutputCollector):
    """Sends the first token and the prompt's logprobs, behind the last page."""

    def __init__(self, request: Request, sender: KVSender, fail: Fail) -> None:
        super().__init__(request)
        self.samples *= request.first_sample + 1  # in a later wave, its one sample has that index
        self._sender, self._fail = sender, fail

    def close(self, failure: BaseException | None = None) -> None:
        super().close(failure)
        self._sender.next_page.pop(self.request.id, None)
        if failure:
            return self._fail(failure)
        if (sample := self.samples[0]).tokens:  # unless it was aborted
            rows = sample.logprobs
            logprobs = np.frombuffer(rows[0], np.int32)[None] if rows else None
            scores = np.concatenate(self.prompt_logprobs) if self.prompt_logprobs else None
            experts = np.concatenate(sample.routed_experts) if sample.routed_experts else None
            results = [ModelRunnerOutput(np.array(sample.tokens), logprobs, scores, None, experts)]
            values, arrays = encode_results(results)
            fields = {"ticket": self.request.id, "results": values} | self._sender.stats()
            self._sender.send(Message("result", fields, arrays))


def serve_prefills(runner: ModelRunner, config: EngineConfig, link: Link, fail: Fail) -> None:
    """Computes the prompts that come over the link, until it ends."""
    scheduler = Scheduler(runner.capacity, config.enable_prefix_caching)
    sender = KVSender(runner, scheduler, link)
    loop = EngineLoop(EngineCore(scheduler, sender), config.step_timeout)

    def warm_up() -> None:
        try:
            loop.warmup()
            sender.send(Message("warmed", sender.stats()))
        except Exception as failure:
            fail(failure)

    try:
        link.send(Message("started", sender.stats()))
        while True:
            kind, fields, _ = link.receive()
            if kind == "prefill":
                request = decode_request(fields["request"])
                params = request.params.model_copy(update={"n": 1})  # the others fork from it
                sender.next_page[request.id] = fields["first_page"]
                loop.submit([Reply(replace(request, params=params, max_tokens=1), sender, fail)])
            elif kind == "abort":
                loop.abort(fields["ticket"])
            else:
                threading.Thread(target=warm_up, daemon=True).start()
    finally:
        loop.close()
