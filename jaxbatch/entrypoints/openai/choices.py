"""One sample as one of OpenAI's choices. A whole choice is a stream of one delta."""

from typing import Any

from jaxbatch.engine.input.processor import CheckedRequest
from jaxbatch.entrypoints.openai.bodies import ChatBody, CompletionBody
from jaxbatch.entrypoints.openai.calls_json import ToolCall
from jaxbatch.entrypoints.openai.logprobs import (
    Entry,
    Offsets,
    Speller,
    chat_logprobs,
    completion_logprobs,
    trimmed,
)
from jaxbatch.entrypoints.openai.replies import ReplyParser
from jaxbatch.outputs import CompletionOutput

PromptLogprobs = list[Entry | None] | None


class TextChoice:
    def __init__(
        self, request: CheckedRequest, speller: Speller, echo: str | None, body: CompletionBody
    ) -> None:
        self._prompt, self._speller = request.prompt, speller
        self._echo, self._prompt_only = echo, body.max_tokens == 0
        self._num_top = body.logprobs or 0
        self._offsets = Offsets(speller, request.params.skip_special_tokens)

    def visible(self, delta: CompletionOutput) -> CompletionOutput:
        """The engine samples at least one token, even for max_tokens=0."""
        if not self._prompt_only or delta.finish_reason == "abort":
            return delta
        logprobs: list[Entry] | None = None if delta.logprobs is None else []
        return CompletionOutput(delta.index, "", [], logprobs, "length")

    def add(self, delta: CompletionOutput, prompt_logprobs: PromptLogprobs) -> dict[str, Any]:
        echo, self._echo, logprobs = self._echo, None, None
        if delta.logprobs is not None:
            prompt = [] if echo is None else list(self._prompt)
            offsets = [] if echo is None else self._offsets.of_prompt(prompt, echo)
            scored = zip(prompt, prompt_logprobs or ())
            entries = [entry and trimmed(entry, token, self._num_top) for token, entry in scored]
            logprobs = completion_logprobs(
                self._speller,
                prompt + delta.token_ids,
                [*entries, *delta.logprobs],
                offsets + self._offsets.of_output(delta.token_ids),
            )
        text = (echo or "") + delta.text
        return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}


class ChatChoice:
    def __init__(
        self, parser: ReplyParser, speller: Speller, body: ChatBody, call_prefix: str
    ) -> None:
        self._parser, self._speller, self._body = parser, speller, body
        self._call_prefix = call_prefix
        self._begun = self._called = False
        self._num_calls = 0  # that the client has heard of
        self._open_call: ToolCall | None = None  # what it has of the last, until that is whole

    def visible(self, delta: CompletionOutput) -> CompletionOutput:
        return delta

    def add(self, delta: CompletionOutput, prompt_logprobs: PromptLogprobs) -> dict[str, Any]:
        body, last = self._body, delta.finish_reason is not None
        reply = self._parser.feed(delta.text, last)
        message: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        if reply.reasoning and body.include_reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning"), reply.reasoning)
        calls = [self._news_of(call, whole=True) for call in reply.calls]
        if body.stream and not last and (begun := self._parser.begun()):
            calls.append(self._news_of(begun, whole=False))
        if any(calls):
            message["tool_calls"] = list(filter(None, calls))
        if reply.content or (reply.calls and not body.stream):
            message["content"] = reply.content or None
        logprobs = None
        if delta.logprobs is not None:
            num_top = None if body.top_logprobs < 0 else body.top_logprobs
            logprobs = chat_logprobs(self._speller, delta.token_ids, delta.logprobs, num_top)
        called = self._called and delta.finish_reason == "stop"
        return {
            "delta" if body.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }

    def _news_of(self, call: ToolCall, whole: bool) -> dict[str, Any] | None:
        """An open call that this does not continue was malformed, and stays unfinished."""
        if self._called and not self._body.parallel_tool_calls:
            return None
        sent = self._open_call if self._open_call and self._open_call.name == call.name else None
        if sent and not whole and sent.arguments.startswith(call.arguments):
            return None
        self._open_call, self._called = None if whole else call, self._called or whole
        if sent and call.arguments.startswith(sent.arguments):
            function = {"arguments": call.arguments.removeprefix(sent.arguments)}
            return {"index": self._num_calls - 1, "function": function}
        index, self._num_calls = self._num_calls, self._num_calls + 1
        return ({"index": index} if self._body.stream else {}) | {
            "id": f"{self._call_prefix}_{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }


Choice = TextChoice | ChatChoice
