"""HTTP in and out: the key, a body of bounded size, JSON, and errors in OpenAI's shape."""

import hmac
import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from jaxbatch.errors import EngineError, InputError
from jaxbatch.frontends.openai.translation import error_body


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.body, self._headers = status, error_body(message, status, code), headers

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def refusal_of(request: Request, error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case InputError():
            return Refusal(400, str(error))
        case EngineError():
            return Refusal(503, str(error))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
            return Refusal(error.status_code, message, headers=error.headers)
    return Refusal(500, "the server failed on this request: its log has the cause")


def check_key(request: Request, key: bytes | None) -> None:
    if key is None:
        return
    scheme, _, token = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if not hmac.compare_digest(token.strip(), key) or scheme.lower() != b"bearer":
        message = "the API key is wrong or missing: send 'Authorization: Bearer KEY'"
        raise Refusal(401, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, max_bytes: int) -> bytearray:
    def check(size: int) -> None:
        if size > max_bytes:
            remedy = "shorten it, or raise --max-body-bytes"
            raise Refusal(413, f"the body is longer than {max_bytes} bytes: {remedy}")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for part in request.stream():
        body += part
        check(len(body))
    return body


def parse_body(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None


def to_json(value: Any) -> bytes:
    """In ASCII, since some clients split a stream at any of Unicode's line breaks."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")
