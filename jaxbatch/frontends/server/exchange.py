"""One call's way back to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from jaxbatch.engine.handle import RequestHandle
from jaxbatch.errors import EngineError, InputError
from jaxbatch.frontends.openai.call import Answer, Call
from jaxbatch.frontends.openai.translation import error_body
from jaxbatch.frontends.server.messages import json_response, to_json

DISCONNECTED = 499  # no client sees it, but the metrics do
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange:
    def __init__(
        self,
        call: Call,
        handles: list[RequestHandle],
        on_first_token: Callable[[], None],
        asgi: tuple[Scope, Receive, Send],
    ) -> None:
        self._call, self._handles, self._on_first_token = call, handles, on_first_token
        self._scope, self._receive, self._send = asgi
        self._answer = Answer(call, streamed=True)
        self._with_usage = call.body.stream_options.include_usage

    async def run(self) -> int:
        """Returns the status. However it ends, its requests end too."""
        answering = asyncio.create_task(self._stream() if self._call.body.stream else self._whole())
        # Sending would not tell of a disconnect while the request waits, or is not streamed.
        leaving = asyncio.create_task(self._wait_for_disconnect())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            return answering.result() if answering.done() else DISCONNECTED
        finally:
            answering.cancel()
            leaving.cancel()
            for handle in self._handles:
                handle.abort()

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _whole(self) -> int:
        await self._follow_all()
        response = await asyncio.to_thread(
            lambda: json_response(self._call.response([h.result() for h in self._handles]))
        )
        await response(self._scope, self._receive, self._send)
        return 200

    async def _stream(self) -> int:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        status = 200
        try:
            await self._follow_all()
            if self._with_usage:
                await self._event(self._answer.envelope([]) | {"usage": self._answer.usage()})
        except (EngineError, InputError) as error:  # a grammar can fail at any token
            status = 400 if isinstance(error, InputError) else 503
            await self._event(error_body(str(error), status))
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        return status

    async def _follow_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt, handle in enumerate(self._handles):
                    tasks.create_task(self._follow(prompt, handle))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _follow(self, prompt: int, handle: RequestHandle) -> None:
        first = True
        async for delta in handle:
            if delta.finish_reason == "abort":
                raise EngineError("the server is shutting down")
            if first:
                self._on_first_token()
                first = False
            if self._call.body.stream:
                chunk = self._answer.envelope([self._answer.choice(prompt, delta)])
                await self._event(chunk | {"usage": None} if self._with_usage else chunk)

    async def _event(self, value: object) -> None:
        body = b"data: %s\n\n" % to_json(value)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
