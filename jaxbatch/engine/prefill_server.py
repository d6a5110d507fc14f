"""A worker that computes prompts, with a scheduler of its own, and streams their pages back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.protocol import read_request
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link, LinkError
from jaxbatch.engine.loop import EngineLoop
from jaxbatch.engine.output.collector import Transcript
from jaxbatch.engine.output.handle import OutputCollector
from jaxbatch.records import Chunk, ChunkResult, Plans, Request, Scores
from jaxbatch.runner.kv_cache.pools import Page
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.pending import Launch
from jaxbatch.scheduler.scheduler import Scheduler


class KVSender:
    """Runs plans, and sends each page as soon as a chunk has filled it or ended its prompt.
    A slot follows the last page."""

    def __init__(
        self, runner: ModelRunner, link: Link, fail: Callable[[BaseException], None]
    ) -> None:
        self.depth, self.micro_batches = runner.depth, runner.micro_batches
        self.next_page: dict[int, int] = {}  # by ticket
        self.fail = fail
        self._runner, self._link = runner, link
        self._layouts = {"page": runner.setup.page_layout, "slot": runner.setup.slot_layout}

    def launch(self, plans: Plans) -> Launch:
        page_labels, slot_labels, exporting = [], [], []
        for plan in plans:
            pages = [(chunk, *page) for chunk in plan.chunks for page in self._finished(chunk)]
            ended = [c for c in plan.chunks if c.samples and self._runner.capacity.has_slots]
            page_labels += [("page", chunk.request.id, count) for chunk, _, count in pages]
            slot_labels += [("slot", chunk.request.id, None) for chunk in ended]
            exports, slots = tuple(page for _, page, _ in pages), tuple(c.seat for c in ended)
            exporting.append(replace(plan, exports=exports, slot_exports=slots))
        launch = self._runner.launch(tuple(exporting), tag=[*page_labels, *slot_labels])
        exported = (page for own in launch.exported + launch.exported_slots for page in own)
        for label, page in zip(launch.tags[-1] or (), exported, strict=True):
            self.send(partial(self._message, page, *label))
        return launch

    def send(self, message: Message | Callable[[], Message]) -> None:
        with suppress(LinkError):  # the session ends when its reader meets it
            self._link.send(message)

    def ready(self) -> bool:
        return True

    def warmup(self) -> Iterator[None]:
        return self._runner.warmup()

    def stats(self) -> dict[str, int]:
        return {"compilations": len(self._runner.programs.compiled)}

    def close(self) -> None:
        self._runner.clear()  # it stays loaded, for the next session

    def _finished(self, chunk: Chunk) -> Iterator[tuple[int, int]]:
        size, end = self._runner.capacity.page_size, chunk.start + len(chunk.tokens)
        for index in range(
            self.next_page[chunk.request.id], (end + chunk.samples * (size - 1)) // size
        ):
            self.next_page[chunk.request.id] = index + 1
            yield chunk.pages[index], min(size, end - index * size)

    def _message(self, page: Page, kind: str, ticket: int, num_tokens: int | None) -> Message:
        return Message(kind, {"ticket": ticket}, self._layouts[kind].join(page, num_tokens))


class Reply(OutputCollector):
    """Sends the first token and the prompt's scores, behind the last page."""

    def __init__(self, request: Request, exporter: KVSender) -> None:
        super().__init__(Transcript(request))
        self._exporter, self._ticket = exporter, request.id
        self._scores: list[Scores] = []

    def record(self, index: int, result: ChunkResult) -> bool:
        self._scores += result.prompt_scores
        if not result.tokens:
            return False
        fields = {"ticket": self._ticket, "result": result._replace(prompt_scores=self._scores)}
        self._exporter.send(Message("result", fields | self._exporter.stats()))
        self.transcript.samples[index].finish("length")
        return True

    def close(self, failure: BaseException | None = None) -> None:
        super().close(failure)
        self._exporter.next_page.pop(self._ticket, None)
        if self.failure:
            self._exporter.fail(self.failure)


def serve_prefills(
    runner: ModelRunner, config: EngineConfig, link: Link, fail: Callable[[BaseException], None]
) -> None:
    """Until the link ends."""
    exporter = KVSender(runner, link, fail)
    scheduler = Scheduler(runner.capacity, config.enable_prefix_caching)
    loop = EngineLoop(scheduler, exporter, step_timeout=config.step_timeout)

    def warm_up() -> None:
        try:
            loop.warmup()
            exporter.send(Message("warmed", exporter.stats()))
        except Exception as failure:
            fail(failure)

    try:
        link.send(Message("started", exporter.stats()))
        while True:
            kind, fields, _ = link.receive()
            if kind == "prefill":
                request = read_request(fields["request"])
                params = request.params.model_copy(update={"n": 1})  # the others fork from it
                exporter.next_page[request.id] = fields["first_page"]
                loop.submit([Reply(replace(request, params=params, max_tokens=1), exporter)])
            elif kind == "abort":
                loop.abort(fields["ticket"])
            else:
                threading.Thread(target=warm_up, daemon=True).start()
    finally:
        loop.close()
