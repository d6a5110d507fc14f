"""From the body of a request to a `Call`. Any thread may translate, and nothing is started."""

import hashlib
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from jaxbatch.engine.detokenizer import TokenBytes
from jaxbatch.engine.requests import CheckedRequest
from jaxbatch.errors import InputError
from jaxbatch.frontends.openai import replies, tools
from jaxbatch.frontends.openai.bodies import ChatBody, CompletionBody, sampling_params
from jaxbatch.frontends.openai.call import Call
from jaxbatch.frontends.openai.choices import ChatChoice, Choice, TextChoice
from jaxbatch.frontends.openai.conversations import ChatTemplate
from jaxbatch.frontends.openai.logprobs import Speller
from jaxbatch.frontends.openai.tagged_text import TaggedText
from jaxbatch.frontends.openai.tool_formats import FORMATS, ToolFormat, format_of
from jaxbatch.llm import LLM

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ToolCallParser = Annotated[
    Literal["auto", "glm", "hermes", "none"],
    typer.Option(help="How the model writes tool calls. auto: as its chat template does."),
]
ReasoningParser = Annotated[
    Literal["auto", "think", "none"],
    typer.Option(help="think: set <think> blocks apart. auto: if the chat template has them."),
]
Prepared = tuple[list[CheckedRequest], Callable[[int, int], Choice]]


class Translator:
    def __init__(
        self,
        llm: LLM,
        model_name: str,
        tool_call_parser: ToolCallParser = "auto",
        reasoning_parser: ReasoningParser = "auto",
    ) -> None:
        self.model_name, self._engine, self._checker = model_name, llm._engine, llm._engine.checker
        tokenizer = self._checker.tokenizer
        self._token_bytes = TokenBytes(tokenizer) if tokenizer else None
        self._template = ChatTemplate(tokenizer) if tokenizer else None
        source = self._template.source if self._template else ""
        self._format = FORMATS.get(
            format_of(source) if tool_call_parser == "auto" else tool_call_parser
        )
        self._reasons = reasoning_parser == "think" or (
            reasoning_parser == "auto" and replies.THINK in source
        )

    def read(self, url: str, body: Any, default_seed: int | None = None) -> Call:
        """`default_seed` stands in for a seed that the body lacks, and fixes the ids too."""
        if url not in (COMPLETIONS, CHAT):
            raise InputError(f"url={url!r:.80}: should be {CHAT} or {COMPLETIONS}")
        unique = uuid.uuid4().hex
        if default_seed is not None:
            unique = hashlib.sha256(f"{default_seed:x}".encode()).hexdigest()[:32]
        try:
            checked, sampling = (ChatBody if url == CHAT else CompletionBody).read(body)
            speller = Speller(self._token_bytes, checked.return_tokens_as_token_ids)
            if isinstance(checked, ChatBody):
                prepared = self._chat(checked, {"seed": default_seed} | sampling, speller, unique)
            else:
                prepared = self._completion(checked, sampling, speller, default_seed)
        except RecursionError:
            raise InputError("the body is nested too deeply") from None
        name = f"chatcmpl-{unique}" if url == CHAT else f"cmpl-{unique}"
        return Call(self._engine, self.model_name, name, checked, *prepared)

    def _completion(
        self, body: CompletionBody, sampling: dict[str, Any], speller: Speller, seed: int | None
    ) -> Prepared:
        params = sampling_params(
            max_tokens=max(body.max_tokens, 1),
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            **sampling,
        )
        requests, echoes = [], []
        for index, prompt in enumerate(body.prompt):
            if seed is not None and "seed" not in sampling:  # so that equal prompts differ
                params = params.model_copy(update={"seed": seed + index})
            try:
                ids = prompt
                if isinstance(prompt, str):
                    tokenizer = self._checker.require_tokenizer("text prompts")
                    ids = tokenizer.encode(prompt, body.add_special_tokens)
                requests.append(self._checker.check({"prompt_token_ids": ids}, params))
            except InputError as error:
                raise InputError(f"prompt {index}: {error}" if body.prompt[1:] else error) from None
            echoes.append(self._text_of(prompt) if body.echo else None)
        return requests, lambda prompt, _: TextChoice(
            requests[prompt], speller, echoes[prompt], prompt_only=body.max_tokens == 0
        )

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self._checker.tokenizer.decode(prompt) if self._checker.tokenizer else ""

    def _chat(
        self, body: ChatBody, sampling: dict[str, Any], speller: Speller, unique: str
    ) -> Prepared:
        tokenizer = self._checker.require_tokenizer("messages")
        template, token_bytes = self._template, self._token_bytes
        assert template is not None and token_bytes is not None
        schemas = tools.offered_tools(body)
        forced = tools.forced_calls_schema(body, schemas)
        if schemas and "structured_outputs" in sampling:
            raise InputError(
                "response_format and structured_outputs leave no room for a tool call: "
                "leave them out, or set tool_choice to 'none'"
            )
        if forced:
            sampling |= {"structured_outputs": {"json": forced}}
        tool_format = self._tool_format(schemas) if schemas and not forced else None
        text, ids = template.render(body, with_tools=bool(schemas))
        reasoning = self._reasoning_after(text, body)
        if "structured_outputs" in sampling:  # it binds from the first token on
            if reasoning == "open":
                ids = ids + tokenizer.encode(replies.END_THINK, add_special_tokens=False)
            reasoning = "never"
        params = sampling_params(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            **sampling,
        )
        tags = [replies.CALL, replies.END_CALL, *tool_format.tags] if tool_format else []
        tags += [] if reasoning == "never" else [replies.THINK, replies.END_THINK]
        skipped = template.special_ids if params.skip_special_tokens else {}
        if special_tags := {skipped[tag] for tag in tags if tag in skipped}:
            params.skip_special_tokens = False  # so that a stop string can be a tag

        def new_choice(prompt: int, sample: int) -> Choice:
            return ChatChoice(
                replies.ForcedCallsParser()
                if forced
                else replies.ReplyParser(tool_format, reasoning),
                TaggedText(token_bytes, special_tags, params) if special_tags else None,
                speller,
                body.top_logprobs,
                body.stream,
                body.parallel_tool_calls,
                f"call_{unique[:20]}_{sample}",
            )

        return [self._checker.check({"prompt_token_ids": ids}, params)], new_choice

    def _tool_format(self, schemas: dict[str, Any]) -> ToolFormat:
        if self._format is None:
            raise InputError(
                "tools with tool_choice='auto' need a model whose calls can be read: set "
                "tool_choice to 'required' or to a function, or start with --tool-call-parser"
            )
        return self._format(schemas)

    def _reasoning_after(self, prompt: str, body: ChatBody) -> replies.Reasoning:
        if not self._reasons:
            return "never"
        if prompt.rstrip().endswith(replies.THINK):
            return "open"
        if not body.continue_final_message:
            return "possible"
        begun = str(body.messages[-1].get("content"))
        return "open" if begun.rfind(replies.THINK) > begun.rfind(replies.END_THINK) else "never"


def error_body(message: str, status: int = 400, code: str | None = None) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
