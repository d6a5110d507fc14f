"""Which of a row's columns are its id, its request, and data to carry to the output."""

from dataclasses import asdict, dataclass
from typing import Any

from jaxbatch.entrypoints.openai.bodies import ChatBody, CompletionBody
from jaxbatch.vllm_arguments import rule_for

REQUEST_FIELDS = ChatBody.field_names() | CompletionBody.field_names()
ENVELOPE = {"method", "url", "body"}  # of OpenAI's batch rows
_PROMPTS = ("prompt", "messages")


@dataclass(frozen=True)
class Columns:
    prompt_column: str | None = None
    id_column: str | None = None
    keep_columns: tuple[str, ...] = ()  # "all": each that means nothing to a request

    @property
    def chosen(self) -> dict[str, Any]:
        """The column flags that are not left at their defaults."""
        return {name: value for name, value in asdict(self).items() if value}

    @property
    def names(self) -> set[str]:
        """The columns that the flags name."""
        named = {self.prompt_column, self.id_column, *set(self.keep_columns) - {"all"}}
        return {name for name in named if name}

    def split(self, row: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The id, the request's fields, and the columns to keep."""
        fields, prompt_column = dict(row), self.prompt_column
        given_id = fields.pop(self.id_column or "custom_id", None)
        kept = {name: row.get(name) for name in self.keep_columns if name != "all"}
        for name in kept.keys() - _PROMPTS:
            fields.pop(name, None)
        if prompt_column:
            fields.pop(prompt_column, None)
            others = {name: fields.pop(name) for name in _PROMPTS if name in fields}  # only data
            kept |= others if "all" in self.keep_columns else {}
            fields[_kind_of(row.get(prompt_column))] = row.get(prompt_column)
        elif _kind_of(fields.get("prompt")) == "messages" and fields.get("messages") is None:
            fields["messages"] = fields.pop("prompt")  # as the datasets of TRL and verl have it
        if "all" in self.keep_columns:
            meant = ENVELOPE if is_wrapped(fields) else REQUEST_FIELDS
            kept |= {name: fields.pop(name) for name in list(fields) if name not in meant}
        return given_id, fields, kept


def is_wrapped(fields: dict[str, Any]) -> bool:
    """Whether it is one of OpenAI's batch rows. A plain row's url is only data."""
    present = {name for name, value in fields.items() if value is not None}
    has_body = isinstance(fields.get("body"), dict)
    return bool(present & ENVELOPE) and (has_body or present.isdisjoint(_PROMPTS))


def unknown_columns(fields: dict[str, Any]) -> list[str]:
    present = [name for name, value in fields.items() if value is not None]
    if is_wrapped(fields):
        return [name for name in present if name not in ENVELOPE]
    unknown = [name for name in present if name not in REQUEST_FIELDS][:100]
    return [name for name in unknown if not rule_for("request", name[:80])]


def has_prompt(fields: dict[str, Any]) -> bool:
    return any(fields.get(name) is not None for name in (*_PROMPTS, "body"))


def _kind_of(prompt: Any) -> str:
    is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    return "messages" if is_chat else "prompt"
