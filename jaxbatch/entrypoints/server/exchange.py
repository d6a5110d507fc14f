"""One call's way back to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from jaxbatch.entrypoints.openai.call import Answer
from jaxbatch.entrypoints.server.messages import refusal_of, to_json, unless_disconnected
from jaxbatch.entrypoints.server.submission import Submission
from jaxbatch.errors import EngineError, InputError
from jaxbatch.outputs import CompletionOutput

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange:
    def __init__(
        self,
        submission: Submission,
        cached_tokens: bool,
        on_first_token: Callable[[], None],
        asgi: tuple[Scope, Receive, Send],
    ) -> None:
        """`cached_tokens`: see `Answer`."""
        self._submission, self._on_first_token = submission, on_first_token
        self._call, self._handles = (call := submission.call), submission.handles
        self._ended = False
        self._scope, self._receive, self._send = asgi
        self._answer = Answer(call, call.body.stream, cached_tokens)
        self._with_usage = call.body.stream_options.include_usage

    async def run(self) -> int:
        """Answers, and returns the status. However this ends, the call's requests end too."""
        answering = asyncio.create_task(self._stream() if self._call.body.stream else self._whole())
        try:  # sending would not tell of a disconnect while the request waits, or is not streamed
            return await unless_disconnected(answering, self._receive)
        finally:
            self._ended = True
            for handle in self._handles:
                handle.abort()

    async def _whole(self) -> int:
        await self._follow_all()
        response = Response(await asyncio.to_thread(self._body), media_type="application/json")
        await response(self._scope, self._receive, self._send)
        return 200

    def _body(self) -> bytes:
        """A choice at a time, since no other thread runs during a call of `to_json`."""
        results, choices = [handle.result() for handle in self._handles], []
        _refuse_aborted(*(output for result in results for output in result.outputs))
        for choice in self._answer.choices(results):
            if self._ended:
                return b""
            choices.append(to_json(choice))
        rest = self._answer.whole([], results)
        del rest["choices"]
        return b'%s,"choices":[%s]}' % (to_json(rest)[:-1], b",".join(choices))

    async def _stream(self) -> int:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        status = 200
        try:
            await self._follow_all()
            if self._with_usage:
                usage = self._answer.usage([handle.result() for handle in self._handles])
                await self._event(self._answer.envelope([]) | {"usage": usage})
        except (EngineError, InputError) as error:  # a grammar can fail at any token
            status = (refusal := refusal_of(error)).status
            await self._event(refusal.body)
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        return status

    async def _follow_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt in range(len(self._handles)):
                    tasks.create_task(self._follow(prompt))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _follow(self, prompt: int) -> None:
        first = True
        async with self._submission.running(prompt) as handle:
            deltas: Any = aiter(handle)
            async with aclosing(deltas):
                async for delta in deltas:
                    _refuse_aborted(delta)
                    if first:
                        self._on_first_token()
                        first = False
                    if not self._call.body.stream:
                        break  # following each token would cost the engine time
                    chunk = self._answer.envelope([self._answer.choice(prompt, delta)])
                    await self._event(chunk | {"usage": None} if self._with_usage else chunk)
            await handle._end()

    async def _event(self, value: object) -> None:
        body = b"data: %s\n\n" % to_json(value)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


def _refuse_aborted(*outputs: CompletionOutput) -> None:
    if any(output.finish_reason == "abort" for output in outputs):
        raise EngineError("the server is shutting down")
