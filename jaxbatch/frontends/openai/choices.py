"""One sample as one of OpenAI's choices. A whole choice is a stream of one delta."""

from dataclasses import dataclass, replace
from typing import Any

from jaxbatch.engine.requests import CheckedRequest
from jaxbatch.frontends.openai.logprobs import (
    Entry,
    Offsets,
    Speller,
    chat_logprobs,
    completion_logprobs,
)
from jaxbatch.frontends.openai.replies import ForcedCallsParser, ReplyParser
from jaxbatch.frontends.openai.tagged_text import TaggedText
from jaxbatch.outputs import CompletionOutput

PromptLogprobs = list[Entry | None] | None


class TextChoice:
    def __init__(
        self, request: CheckedRequest, speller: Speller, echo: str | None, prompt_only: bool
    ) -> None:
        self._prompt, self._speller = list(request.prompt), speller
        self._echo, self._prompt_only = echo, prompt_only
        self._offsets = Offsets(speller, request.params.skip_special_tokens)

    def visible(self, delta: CompletionOutput) -> CompletionOutput:
        """The engine samples at least one token, even for max_tokens=0."""
        if not self._prompt_only or delta.finish_reason == "abort":
            return delta
        logprobs: list[Entry] | None = None if delta.logprobs is None else []
        return replace(delta, text="", token_ids=[], logprobs=logprobs, finish_reason="length")

    def add(self, delta: CompletionOutput, prompt_logprobs: PromptLogprobs) -> dict[str, Any]:
        echo, self._echo, logprobs = self._echo, None, None
        if delta.logprobs is not None:
            prompt = [] if echo is None else self._prompt
            offsets = [] if echo is None else self._offsets.of_prompt(prompt, echo)
            logprobs = completion_logprobs(
                self._speller,
                prompt + delta.token_ids,
                [*(prompt_logprobs or ()), *delta.logprobs],
                offsets + self._offsets.of_output(delta.token_ids),
            )
        text = (echo or "") + delta.text
        return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}


@dataclass
class ChatChoice:
    parser: ReplyParser | ForcedCallsParser
    tagged: TaggedText | None
    speller: Speller
    num_top: int
    streamed: bool
    parallel_calls: bool
    call_prefix: str
    _num_calls: int = 0
    _begun: bool = False

    def visible(self, delta: CompletionOutput) -> CompletionOutput:
        return replace(delta, text=self.tagged.add(delta)) if self.tagged else delta

    def add(self, delta: CompletionOutput, prompt_logprobs: PromptLogprobs) -> dict[str, Any]:
        reply = self.parser.feed(delta.text, last=delta.finish_reason is not None)
        message: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        for call in reply.calls if self.parallel_calls else reply.calls[: 1 - self._num_calls]:
            described = {
                "id": f"{self.call_prefix}_{self._num_calls}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            place = {"index": self._num_calls} if self.streamed else {}
            message.setdefault("tool_calls", []).append(place | described)
            self._num_calls += 1
        if reply.content or (reply.calls and not self.streamed):
            message["content"] = reply.content or None
        logprobs = None
        if delta.logprobs is not None:
            logprobs = chat_logprobs(self.speller, delta.token_ids, delta.logprobs, self.num_top)
        called = self._num_calls and delta.finish_reason == "stop"
        return {
            "delta" if self.streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }


Choice = TextChoice | ChatChoice
