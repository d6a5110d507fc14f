"""Runs a request whose samples do not all fit at once as waves, one after another."""

from dataclasses import replace

from jaxbatch.engine.output.collector import Transcript
from jaxbatch.records import Request


class Waves:
    """To the scheduler, each wave is a request under the same id. Most requests are one wave."""

    def __init__(self) -> None:
        self._running: dict[int, range] = {}  # by request id: the samples of its present wave

    def first(self, request: Request) -> Request:
        return self._wave(request, 0) if request.wave_size else request

    def next(self, transcript: Transcript) -> Request | None:
        """After a wave has ended. None if the request has."""
        if (ended := self._running.pop(transcript.request.id, None)) is None:
            return None
        if ended.stop == len(transcript.samples) or transcript.samples[ended.stop].finish_reason:
            return None
        return self._wave(transcript.request, ended.stop)

    def sample(self, request_id: int, sequence: int) -> int:
        """The caller's index for the scheduler's."""
        return self._running[request_id][sequence] if request_id in self._running else sequence

    def _wave(self, request: Request, first: int) -> Request:
        samples = self._running[request.id] = range(first, request.params.n)[: request.wave_size]
        changes = {"n": len(samples)} | ({"prompt_logprobs": None} if first else {})
        params = request.params.model_copy(update=changes)
        return replace(request, params=params, first_sample=first, wave_size=None)
