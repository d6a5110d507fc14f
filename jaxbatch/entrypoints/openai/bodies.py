"""The fields of OpenAI's request bodies."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from jaxbatch.errors import InputError
from jaxbatch.sampling_params import SamplingParams
from jaxbatch.validation import Integer, Options, remedy_for_unknown
from jaxbatch.vllm_arguments import without_vllm_arguments

MAX_PROMPTS, MAX_MESSAGES, MAX_TOOLS = 2048, 1 << 16, 4096


# These mean the same in a body as in `SamplingParams`, which checks them.
_SAMPLING = SamplingParams.model_fields.keys() - {"max_tokens", "logprobs", "prompt_logprobs"}
_GUIDED = {  # vLLM's earlier spelling of `structured_outputs`
    f"guided_{key}": key for key in ("json", "regex", "choice", "grammar", "whitespace_pattern")
}
Count = Annotated[Integer, Field(ge=0)]
CountOrAll = Annotated[Integer, Field(ge=-1)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(Options):
    """What both endpoints take, beside the fields of `SamplingParams`."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: CountOrAll | None = None
    cache_salt: str = Field(default="", max_length=1024)

    @classmethod
    def field_names(cls) -> set[str]:
        return cls.model_fields.keys() | _SAMPLING | _GUIDED.keys()

    @classmethod
    def read(cls, body: Any) -> tuple[Self, dict[str, Any]]:
        """The body, and its keywords for `SamplingParams`. A null is as good as no field."""
        if not isinstance(body, Mapping):
            raise InputError(f"the body must be a JSON object, not {reprlib.repr(body)}")
        if body.get("best_of") == body.get("n"):  # it picks all of its samples
            body = {**body, "best_of": None}
        own, sampling, guided, known = {}, {}, {}, cls.field_names()
        for name, value in without_vllm_arguments("request", body, known).items():
            if value is None:
                continue
            if name in cls.model_fields:
                own[name] = value
            elif name in _SAMPLING:
                sampling[name] = value
            elif name in _GUIDED:
                guided[_GUIDED[name]] = value
            else:
                remedy = remedy_for_unknown(name, known)
                raise InputError(f"the field {name!r:.80} is not supported: {remedy}")
        checked = cls(**own)
        if checked.stream and checked.prompt_logprobs is not None:
            raise InputError("prompt_logprobs cannot be streamed: leave stream out")
        schema, spacing = checked.schema_asked_for(), guided.pop("whitespace_pattern", None)
        structures = [sampling.get("structured_outputs"), guided or None]
        structures.append(None if schema is None else {"json": schema})
        match [structure for structure in structures if structure is not None]:
            case [_, _, *_]:
                raise InputError(
                    "give only one of response_format, structured_outputs and guided_*"
                )
            case [dict(structure)]:
                sampling["structured_outputs"] = {"whitespace_pattern": spacing} | structure
        return checked, sampling

    def schema_asked_for(self) -> dict[str, Any] | None:
        asked = self.response_format
        if asked.type != "json_schema":
            return {"type": "object"} if asked.type == "json_object" else None
        if asked.json_schema is None:
            raise InputError("response_format.json_schema is required with the type 'json_schema'")
        return asked.json_schema.content


class CompletionBody(Body):
    prompt: list[Any]  # of texts, or of lists of token ids
    max_tokens: Count = 16
    logprobs: CountOrAll | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, value: Any) -> Any:
        def is_one(item: Any) -> bool:
            are_ids = isinstance(item, list) and all(type(token) is int for token in item)
            return are_ids or isinstance(item, str)

        if is_one(value):
            return [value]
        if not isinstance(value, list) or not all(map(is_one, value)):
            raise ValueError("should be a text, a list of token ids, or a list of either")
        if len(value) > MAX_PROMPTS:
            raise ValueError(f"a request takes at most {MAX_PROMPTS} prompts: send several")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise ValueError("max_tokens=0 asks for nothing: raise it, or set echo")
        if self.stream and self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs cannot be streamed: leave stream out")
        return self


class ChatBody(Body):
    messages: Objects = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: Integer | None = Field(default=None, ge=1)
    max_completion_tokens: Integer | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: CountOrAll = 0
    tools: Objects = Field(default_factory=list, max_length=MAX_TOOLS)
    documents: Objects | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: set that to true")
        return self
