"""The prefill worker's side of a KV transfer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import Link
from jaxbatch.errors import LinkError
from jaxbatch.records import Chunk, Step, split_sequence_id
from jaxbatch.runner.kv_cache.pools import Page
from jaxbatch.runner.model_runner import ModelRunner
from jaxbatch.runner.pending import PendingOutput
from jaxbatch.scheduler.scheduler import Scheduler


class KVSender:
    """An executor that sends each page as soon as a chunk has filled it or ended its prompt. The
    recurrent state follows the last page."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, link: Link) -> None:
        self.depth, self.micro_batches = runner.depth, runner.micro_batches
        self.ready, self.warmup = runner.ready, runner.warmup
        self.close = runner.clear  # it stays loaded, for the next session
        self.next_page: dict[int, int] = {}  # by ticket, which is the request's id here
        self._runner, self._scheduler, self._link = runner, scheduler, link
        self._layouts = {"page": runner.setup.page_layout, "state": runner.setup.state_layout}

    def execute(self, step: Step) -> PendingOutput:
        labels: dict[tuple[str, int, int], tuple[str, int, int | None]] = {}  # as `exported` is
        for replica, output in enumerate(step):
            output.exports, output.state_exports = pages, states = list[int](), list[int]()
            for chunk in output.chunks:
                ticket = split_sequence_id(chunk.sequence_id)[0]
                for page, count in self._filled(ticket, chunk):
                    labels["exports", replica, len(pages)] = "page", ticket, count
                    pages.append(page)
                if chunk.samples and self._runner.capacity.is_recurrent:
                    labels["state_exports", replica, len(states)] = "state", ticket, None
                    states.append(chunk.row)
        pending = self._runner.execute(step, tag=labels)
        leaving = pending.batches[-1]
        for key, label in (leaving.tag or {}).items():
            self.send(partial(self._message, leaving.exported[key], *label))
        return pending

    def send(self, message: Message | Callable[[], Message]) -> None:
        with suppress(LinkError):  # the session ends when its reader meets it
            self._link.send(message)

    def stats(self) -> dict[str, int]:
        return {"compilations": len(self._runner.programs.compiled)}

    def _filled(self, ticket: int, chunk: Chunk) -> Iterator[tuple[int, int]]:
        """Pages, each with its number of tokens."""
        size, end = self._runner.capacity.page_size, chunk.start + len(chunk.tokens)
        pages = self._scheduler.groups[ticket].sequences[0].pages
        for index in range(self.next_page[ticket], (end + chunk.samples * (size - 1)) // size):
            self.next_page[ticket] = index + 1
            yield pages[index], min(size, end - index * size)

    def _message(self, page: Page, kind: str, ticket: int, num_tokens: int | None) -> Message:
        return Message(kind, {"ticket": ticket}, self._layouts[kind].join(page, num_tokens))
