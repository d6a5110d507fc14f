"""The parsers for tool calls and reasoning, by name. vLLM's names work too."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated

import typer

from jaxbatch.engine.reply_form import THINK, ThinkTags
from jaxbatch.entrypoints.openai import call_lists, harmony, tool_formats
from jaxbatch.errors import InputError

FORMATS: dict[str, type[tool_formats.ToolFormat]] = {
    "deepseek_v3": call_lists.DeepSeek,
    "deepseek_v32": call_lists.Dsml,
    "gemma4": tool_formats.Gemma4,
    "glm": tool_formats.Glm,
    "granite": call_lists.Granite,
    "harmony": harmony.Harmony,
    "hermes": tool_formats.Hermes,
    "kimi_k2": call_lists.Kimi,
    "llama3_json": call_lists.Llama3,
    "mistral": call_lists.Mistral,
    "olmo3": call_lists.Olmo3,
    "phi4_mini_json": call_lists.Phi4Mini,
    "qwen3_coder": tool_formats.Qwen3Coder,
}
THINK_TAGS = {
    "gemma4": ThinkTags("<|channel>thought", "<channel|>"),
    "granite": ThinkTags("Here is my thought process:", "Here is my response:"),
    "harmony": harmony.ANALYSIS,
    "mistral": ThinkTags("[THINK]", "[/THINK]"),
    "think": THINK,
    "think_response": THINK._replace(answer_wrapper=("<response>", "</response>")),
}
_OTHER_FORMAT_NAMES = {
    "deepseek_v31": "deepseek_v3",
    "glm45": "glm",
    "glm47": "glm",
    "granite4": "hermes",
    "llama4_json": "llama3_json",
    "openai": "harmony",
    "qwen3_xml": "qwen3_coder",
}
_OTHER_THINK_NAMES = {"openai_gptoss": "harmony"} | dict.fromkeys(
    ["deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "nemotron_v3", "olmo3", "qwen3"],
    "think",
)

# `auto` picks the first parser of whose texts the chat template has all.
_FORMAT_SIGNS = [
    ("glm", "<arg_key>"),
    ("qwen3_coder", "<tool_call>", "<function="),
    ("hermes", "<tool_call>"),
    ("mistral", "[TOOL_CALLS]"),
    ("llama3_json", "<|start_header_id|>", '"parameters": '),
    ("harmony", "<|channel|>", "<|call|>"),
    ("gemma4", "<|tool_call>"),
    ("deepseek_v32", "｜DSML｜", "function_calls>"),
    ("deepseek_v3", "<｜tool▁call▁begin｜>"),
    ("kimi_k2", "<|tool_call_argument_begin|>"),
    ("granite", "<|start_of_role|>", "<|tool_call|>"),
    ("phi4_mini_json", "<|/tool|>"),
    ("phi4_mini_json", "functools["),
    ("olmo3", "<function_calls>", "<functions>"),
]
_THINK_SIGNS = [
    ("harmony", "<|channel|>analysis"),
    ("gemma4", "<|channel>"),
    ("mistral", "[THINK]"),
    ("granite", "Here is my thought process:"),
    ("think_response", "<think></think>", "<response></response>"),
    ("think", "<think>"),
    ("think", "</think>"),  # DeepSeek-R1-0528's only cuts earlier reasoning off at this
]


def _chosen(flag: str, name: str, own: Collection[str], others: Mapping[str, str]) -> str:
    if (name := others.get(name, name)) not in (known := ["auto", *own, "none"]):
        raise InputError(f"{flag} {name!r:.80} is not implemented: use {', '.join(known)}")
    return name


def tool_call_parser_name(name: str) -> str:
    return _chosen("--tool-call-parser", name, FORMATS, _OTHER_FORMAT_NAMES)


def reasoning_parser_name(name: str) -> str:
    return _chosen("--reasoning-parser", name, THINK_TAGS, _OTHER_THINK_NAMES)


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
        help=f"How the model marks its reasoning: {', '.join(THINK_TAGS)} or none. "
        "Default: auto, as its chat template does."
    ),
]


def format_of(template: str) -> str:
    """The format of calls that a chat template teaches, or "none"."""
    return _first_match(_FORMAT_SIGNS, template)


def reasoning_of(template: str) -> str:
    """The parser for the reasoning that a chat template knows of, or "none"."""
    return _first_match(_THINK_SIGNS, template)


def _first_match(rows: Sequence[tuple[str, ...]], template: str) -> str:
    return next((name for name, *signs in rows if all(s in template for s in signs)), "none")
