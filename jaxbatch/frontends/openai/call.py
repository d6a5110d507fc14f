"""A checked request body: it starts its prompts, and shapes what they return."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jaxbatch.engine.handle import RequestHandle
from jaxbatch.engine.requests import CheckedRequest
from jaxbatch.frontends.openai.bodies import Body, ChatBody
from jaxbatch.frontends.openai.choices import Choice, PromptLogprobs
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
    created: int = field(default_factory=lambda: int(time.time()))

    def submit(self) -> list[RequestHandle]:
        """Starts all of the prompts, or none."""
        handles = []
        try:
            for request in self.requests:
                handles.append(self.engine.submit(request))
        except BaseException:
            for handle in handles:
                handle.abort()
            raise
        return handles

    def response(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        """The whole body, from the results of the handles in their order."""
        answer = Answer(self, streamed=False)
        choices = [
            answer.choice(prompt, output, result.prompt_logprobs)
            for prompt, result in enumerate(results)
            for output in result.outputs
        ]
        return answer.envelope(choices) | {"usage": answer.usage()}


class Answer:
    """A response in the making."""

    def __init__(self, call: Call, streamed: bool) -> None:
        self._call, self._chat = call, isinstance(call.body, ChatBody)
        chat_kind = "chat.completion.chunk" if streamed else "chat.completion"
        self._kind = chat_kind if self._chat else "text_completion"
        self._with_ids = call.body.return_token_ids or call.engine.checker.tokenizer is None
        self._choices: dict[int, Choice] = {}
        self._num_tokens = self._num_envelopes = 0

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
        self._num_envelopes += 1
        return body

    def usage(self) -> dict[str, int]:
        num_prompt = sum(len(request.prompt) for request in self._call.requests)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_tokens,
            "total_tokens": num_prompt + self._num_tokens,
        }
