"""A chat request's options for the chat template, its tools, and the schema of a forced call."""

import inspect
import json
import re
import reprlib
from typing import Any

from jaxbatch.engine.input.conversations import ChatPrompt, render_chat
from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.entrypoints.openai.bodies import ChatBody
from jaxbatch.entrypoints.openai.calls_json import Schema
from jaxbatch.entrypoints.openai.parsers import reasoning_of
from jaxbatch.errors import InputError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_READS_THINKING = re.compile(r"\b(if|elif|not) thinking\b[^\n{]*%}")  # DeepSeek's and Granite's
_HARMONY_EFFORTS = ("low", "medium", "high")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        """`variables`: for requests that do not set them."""
        self.tokenizer, self._defaults = tokenizer, variables
        self.source = tokenizer.template_source()
        self._reads_thinking = bool(_READS_THINKING.search(self.source))
        self._is_harmony = reasoning_of(self.source) == "harmony"
        # These would steer transformers, and one of them would run a template of the client's.
        parameters = inspect.signature(tokenizer.inner.apply_chat_template).parameters
        self._reserved = {"messages", "self", *parameters}
        self._check(variables)

    def render(
        self, body: ChatBody, with_tools: bool, truncated: bool = False, forces_call: bool = False
    ) -> ChatPrompt:
        options = self._variables(body) | {
            "tools": body.tools if with_tools else None,
            "documents": body.documents,
            "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
            "continue_final_message": body.continue_final_message,
        }
        how = {"strict": True, "truncated": truncated, "forces_call": forces_call}
        return render_chat(self.tokenizer, body.messages, options, **how)

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        variables = dict(body.chat_template_kwargs)
        if (effort := body.reasoning_effort) is not None:
            has_switch = self._reads_thinking or "enable_thinking" in self.source
            if self._is_harmony and effort not in _HARMONY_EFFORTS:
                raise InputError(
                    f"reasoning_effort={effort!r:.80}: this model always reasons, and takes "
                    f"{', '.join(_HARMONY_EFFORTS)}"
                )
            if "reasoning_effort" in self.source:
                variables["reasoning_effort"] = effort
            elif not has_switch and effort != "none":
                raise InputError(
                    "the model's chat template has no reasoning_effort and no enable_thinking: "
                    "leave it out"
                )
            variables.setdefault("enable_thinking", effort != "none")
        self._check(variables)
        return self._with_thinking(self._defaults) | self._with_thinking(variables)

    def _with_thinking(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Some templates call `enable_thinking` just `thinking`."""
        if self._reads_thinking and "enable_thinking" in variables:
            return {"thinking": variables["enable_thinking"]} | variables
        return variables

    def _check(self, variables: dict[str, Any]) -> None:
        if reserved := variables.keys() & self._reserved:
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)!r}: leave it out")
        # Quotes are looked at as they are, since Gemma 4 has a token that holds one.
        text = json.dumps(variables, ensure_ascii=False).replace('\\"', '"')
        if token := self.tokenizer.find_reserved(text):
            raise InputError(f"chat_template_kwargs cannot hold the special token {token}")


def offered_tools(body: ChatBody) -> dict[str, Schema]:
    """The parameters of each tool that the model may call, by its name."""
    schemas: dict[str, Schema] = {}
    for index, tool in enumerate(body.tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                schemas[name] = function.get("parameters") or _NO_PARAMETERS
            case _:
                raise InputError(
                    f"tools.{index} must be {{'type': 'function', 'function': {{'name': ...}}}}, "
                    f"not {reprlib.repr(tool)}"
                )
        if not isinstance(schemas[name], dict):
            raise InputError(f"tools.{index}.function.parameters must be a JSON schema")
        if len(schemas) <= index:
            raise InputError(f"tools names {name!r:.80} twice: give each tool its own name")
    return {} if body.tool_choice == "none" else schemas


def forced_calls_schema(body: ChatBody, schemas: dict[str, Schema]) -> dict[str, Any] | None:
    """The JSON schema of the list of calls that `tool_choice` demands, if it demands any."""
    match body.tool_choice:
        case "auto" | "none":
            return None
        case "required":
            names, several = list(schemas), body.parallel_tool_calls
        case {"type": "function", "function": {"name": str(name)}}:
            names, several = [name], False
        case other:
            raise InputError(
                f"tool_choice={reprlib.repr(other)}: should be 'none', 'auto', 'required' or "
                "{'type': 'function', 'function': {'name': ...}}"
            )
    if not names or names[0] not in schemas:
        raise InputError(f"tool_choice={reprlib.repr(body.tool_choice)}: tools has no such tool")
    definitions, calls = {}, []
    for index, name in enumerate(names):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = {"type": "object"} | _moved(schemas[name], place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(_NO_PARAMETERS | {"properties": properties, "required": list(properties)})
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return schema if several else schema | {"maxItems": 1}


def _moved(schema: Any, place: str) -> Any:
    """The schema, with its references to itself leading to `place`."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = place + target[1:]
    return moved
