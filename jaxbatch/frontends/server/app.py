"""The routes."""

import asyncio
import time
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from jaxbatch.errors import EngineError, InputError
from jaxbatch.frontends.openai.call import Call
from jaxbatch.frontends.openai.translation import CHAT, COMPLETIONS, Translator
from jaxbatch.frontends.server import messages
from jaxbatch.frontends.server.exchange import DISCONNECTED, Exchange
from jaxbatch.frontends.server.messages import Refusal
from jaxbatch.frontends.server.metrics import Metrics
from jaxbatch.frontends.server.monitor import Monitor
from jaxbatch.llm import LLM


def make_app(
    llm: LLM, translator: Translator, monitor: Monitor, key: bytes | None, max_body_bytes: int
) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), Metrics(llm, monitor)
    model = {
        "id": translator.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxbatch",
        "max_model_len": llm._engine.checker.capacity.max_model_len,
    }
    for url in (COMPLETIONS, CHAT):
        route = _Generate(url, translator, monitor, metrics, key, max_body_bytes)
        app.routes.append(Route(url, route, methods=["POST"]))

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        messages.check_key(request, key)
        return messages.json_response({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        monitor.check_health()
        return messages.json_response({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return messages.refusal_of(request, error).response()

    for kind in (Refusal, InputError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


@dataclass
class _Generate:
    """In plain ASGI, so that one block spans a request from its submission to its last byte."""

    url: str
    translator: Translator
    monitor: Monitor
    metrics: Metrics
    key: bytes | None
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start, status = Request(scope, receive), time.monotonic(), DISCONNECTED

        def on_first_token() -> None:
            self.metrics.first_token.observe(time.monotonic() - start)

        try:
            call = await self._read(request)
            handles = self.monitor.submit(call)
            self.metrics.prompt_tokens.inc(sum(len(each.prompt) for each in call.requests))
            status = await Exchange(call, handles, on_first_token, (scope, receive, send)).run()
        except ClientDisconnect:
            pass
        except Exception as error:
            status = messages.refusal_of(request, error).status
            raise
        finally:
            self.metrics.responses.labels(self.url, status).inc()
            if status == 200:
                self.metrics.duration.observe(time.monotonic() - start)

    async def _read(self, request: Request) -> Call:
        messages.check_key(request, self.key)
        body = await messages.read_body(request, self.max_body_bytes)
        with self.monitor.translating():
            return await asyncio.to_thread(self._translate, body)

    def _translate(self, text: bytearray) -> Call:
        body, served = messages.parse_body(text), self.translator.model_name
        if isinstance(body, dict) and (model := body.get("model")) not in (None, "", served):
            message = f"the model {model!r:.200} is not served here: ask for {served!r}"
            raise Refusal(404, message, "model_not_found")
        return self.translator.read(self.url, body)
