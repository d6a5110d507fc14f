"""From a row, of either kind, to a call of OpenAI's API."""

import reprlib
from dataclasses import dataclass, replace
from typing import Any

from jaxbatch.entrypoints.batch.columns import ENVELOPE, is_wrapped
from jaxbatch.entrypoints.batch.identity import row_seed
from jaxbatch.entrypoints.batch.input import Entry
from jaxbatch.entrypoints.openai.call import Call
from jaxbatch.entrypoints.openai.translation import CHAT, COMPLETIONS, Translator
from jaxbatch.errors import InputError

PLAIN_MAX_TOKENS = 256


@dataclass(frozen=True)
class Calls:
    translator: Translator
    seed: int
    defaults: dict[str, Any]  # sampling fields, for rows that lack them
    plain_max_tokens: int = PLAIN_MAX_TOKENS

    def read(self, entry: Entry) -> Call:
        if entry.problem:
            raise InputError(entry.problem)
        fields, defaults = _without_nulls(entry.fields), self.defaults
        if not is_wrapped(fields):
            url, body = _endpoint(fields), fields
            defaults = {"max_tokens": self.plain_max_tokens} | defaults
        else:
            url, body = _unwrap(fields)
        seed = row_seed(self.seed, entry.custom_id)
        call = self.translator.read(url, defaults | body | {"stream": False}, seed)
        return replace(call, created=0)  # so that a row does not depend on when it ran


def _unwrap(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if extra := fields.keys() - ENVELOPE:
        raise InputError(
            f"the field {min(extra)!r:.80} is not supported beside method, url and body: "
            "move it into the body, leave it out, or name it in --keep-columns"
        )
    if str(method := fields.get("method", "POST")).upper() != "POST":
        raise InputError(f"method={reprlib.repr(method)}: should be 'POST'")
    if not isinstance(body := fields.get("body"), dict):
        raise InputError(f"body={reprlib.repr(body)}: should be a JSON object")
    body = _without_nulls(body)
    return fields.get("url") or _endpoint(body), body


def _endpoint(body: dict[str, Any]) -> str:
    if ("prompt" in body) == ("messages" in body):
        raise InputError(f"a row needs either 'prompt' or 'messages', and has {list(body)!r:.200}")
    return CHAT if "messages" in body else COMPLETIONS


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table that is saved as rows has a null for each empty cell."""
    return {name: value for name, value in fields.items() if value is not None}
