"""A chat request's fields, as the options of the model's chat template."""

import inspect
import json
from typing import Any

from jaxbatch.engine.input.conversations import ChatPrompt, render_chat
from jaxbatch.engine.input.tokenizer import Tokenizer
from jaxbatch.entrypoints.openai.bodies import ChatBody
from jaxbatch.errors import InputError


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        """`variables`: for requests that do not set them."""
        self._tokenizer, self._defaults = tokenizer, variables
        self.source = tokenizer.template_source()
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
        return render_chat(self._tokenizer, body.messages, options, **how)

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        variables = dict(body.chat_template_kwargs)
        if (effort := body.reasoning_effort) is not None:
            if "reasoning_effort" in self.source:
                variables["reasoning_effort"] = effort
            elif "enable_thinking" not in self.source and effort != "none":
                raise InputError(
                    "the model's chat template has no reasoning_effort and no enable_thinking: "
                    "leave it out"
                )
            variables.setdefault("enable_thinking", effort != "none")
        self._check(variables)
        return self._defaults | variables

    def _check(self, variables: dict[str, Any]) -> None:
        if reserved := variables.keys() & self._reserved:
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)!r}: leave it out")
        parts = self._tokenizer.split_special(json.dumps(variables, ensure_ascii=False))
        if parts[1:]:
            raise InputError(f"chat_template_kwargs cannot hold the special token {parts[1]}")
