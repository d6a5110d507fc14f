"""The parsers for tool calls and reasoning, by name. vLLM's names work too."""

from collections.abc import Collection, Mapping
from typing import Annotated

import typer

from jaxbatch.entrypoints.openai.tool_formats import (
    Glm,
    Hermes,
    Llama3,
    Mistral,
    Qwen3Coder,
    ToolFormat,
)
from jaxbatch.errors import InputError

FORMATS: dict[str, type[ToolFormat]] = {
    "glm": Glm,
    "hermes": Hermes,
    "llama3_json": Llama3,
    "mistral": Mistral,
    "qwen3_coder": Qwen3Coder,
}
_OTHER_FORMAT_NAMES = {
    "glm45": "glm",
    "glm47": "glm",
    "llama4_json": "llama3_json",
    "qwen3_xml": "qwen3_coder",
}
_OTHER_THINK_NAMES = dict.fromkeys(
    ["deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "nemotron_v3", "olmo3", "qwen3"],
    "think",
)


def _chosen(flag: str, name: str, own: Collection[str], others: Mapping[str, str]) -> str:
    if (name := others.get(name, name)) not in (known := ["auto", *own, "none"]):
        raise InputError(f"{flag} {name!r:.80} is not implemented: use {', '.join(known)}")
    return name


def tool_call_parser_name(name: str) -> str:
    return _chosen("--tool-call-parser", name, FORMATS, _OTHER_FORMAT_NAMES)


def reasoning_parser_name(name: str) -> str:
    return _chosen("--reasoning-parser", name, ["think"], _OTHER_THINK_NAMES)


ToolCallParser = Annotated[
    str | None,
    typer.Option(
        help=f"How the model writes tool calls: {', '.join(FORMATS)} or none. "
        "Default: auto, as its chat template does."
    ),
]
ReasoningParser = Annotated[
    str | None,
    typer.Option(
        help="think, which sets <think> blocks apart, or none. "
        "Default: auto, which is think if the chat template has them."
    ),
]


def format_of(template: str) -> str:
    """The format that a chat template teaches, or "none"."""
    if "<arg_key>" in template:
        return "glm"
    if "<tool_call>" in template:
        return "qwen3_coder" if "<function=" in template else "hermes"
    if "[TOOL_CALLS]" in template:
        return "mistral"
    is_llama = "<|start_header_id|>" in template and '"parameters": ' in template
    return "llama3_json" if is_llama else "none"
