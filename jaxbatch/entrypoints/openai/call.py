"""A checked request body: it starts its prompts, and shapes what they return."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jaxbatch.engine.input.processor import CheckedRequest
from jaxbatch.engine.output.handle import RequestHandle
from jaxbatch.entrypoints.openai import logprobs
from jaxbatch.entrypoints.openai.bodies import Body, ChatBody
from jaxbatch.entrypoints.openai.choices import Choice, PromptLogprobs
from jaxbatch.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from jaxbatch.engine.engine import Engine


@dataclass
class Call:
    engine: "Engine"
    model_name: str
    id: str
    body: Body
    requests: list[CheckedRequest]  # one a prompt
    new_choice: Callable[[int, int], Choice]  # given the indices of its prompt and its sample
    warnings: tuple[str, ...]
    created: int = field(default_factory=lambda: int(time.time()))

    def submit(self) -> list[RequestHandle]:
        """Starts all of the prompts, or none."""
        return self.engine.submit(self.requests)

    def response(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        """The whole body, from the results of the handles in their order."""
        answer = Answer(self, streamed=False)
        return answer.whole(list(answer.choices(results)), results)


class Answer:
    """A response in the making."""

    def __init__(self, call: Call, streamed: bool, cached_tokens: bool = False) -> None:
        """`cached_tokens`: the usage says how many of the prompts' tokens were."""
        self._cached_tokens = cached_tokens
        self._call, self._chat = call, isinstance(call.body, ChatBody)
        chat_kind = "chat.completion.chunk" if streamed else "chat.completion"
        self._kind = chat_kind if self._chat else "text_completion"
        self._with_ids = call.body.return_token_ids or call.engine.checker.tokenizer is None
        self._choices: dict[int, Choice] = {}
        self._num_tokens = self._num_envelopes = 0

    def choices(self, results: Sequence[RequestOutput]) -> Iterator[dict[str, Any]]:
        for prompt, result in enumerate(results):
            scores = {} if self._chat else self._prompt_scores(result)
            for output in result.outputs:
                yield self.choice(prompt, output, result.prompt_logprobs) | scores

    def whole(self, choices: list[Any], results: Sequence[RequestOutput]) -> dict[str, Any]:
        scores = self._prompt_scores(results[0]) if self._chat else {}
        return self.envelope(choices) | scores | {"usage": self.usage(results)}

    def choice(
        self, prompt: int, delta: CompletionOutput, prompt_logprobs: PromptLogprobs = None
    ) -> dict[str, Any]:
        request = self._call.requests[prompt]
        index = prompt * request.params.n + delta.index
        if first := index not in self._choices:
            self._choices[index] = self._call.new_choice(prompt, delta.index)
        delta = self._choices[index].visible(delta)
        self._num_tokens += len(delta.token_ids)
        choice = {"index": index} | self._choices[index].add(delta, prompt_logprobs)
        choice["stop_reason"] = delta.stop_reason
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
            if first and not self._chat:
                choice["prompt_token_ids"] = list(request.prompt)
        return choice

    def envelope(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        call = self._call
        body = {"id": call.id, "object": self._kind, "created": call.created}
        body |= {"model": call.model_name, "choices": choices}
        if self._with_ids and self._chat and not self._num_envelopes:
            body["prompt_token_ids"] = list(call.requests[0].prompt)
        if call.warnings and not self._num_envelopes:
            body["warnings"] = list(call.warnings)
        self._num_envelopes += 1
        return body

    def usage(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        num_prompt = sum(len(request.prompt) for request in self._call.requests)
        details = {"cached_tokens": sum(result.num_cached_tokens for result in results)}
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_tokens,
            "total_tokens": num_prompt + self._num_tokens,
        } | ({"prompt_tokens_details": details} if self._cached_tokens else {})

    def _prompt_scores(self, result: RequestOutput) -> dict[str, Any]:
        if (num_top := self._call.body.prompt_logprobs) is None:
            return {}
        tokens, entries = result.prompt_token_ids, result.prompt_logprobs or ()
        return {"prompt_logprobs": logprobs.prompt_logprobs(tokens, entries, num_top)}
