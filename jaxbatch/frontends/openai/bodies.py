"""The fields of OpenAI's request bodies: which are read, which are ignored and which refused."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from jaxbatch.errors import InputError
from jaxbatch.sampling_params import SamplingParams
from jaxbatch.validation import Integer, Options

MAX_PROMPTS = 2048
# The engine's one thread looks for every stop string after every token.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256

# These mean the same in a body as in `SamplingParams`, which checks them.
_SAMPLING = SamplingParams.model_fields.keys() - {"max_tokens", "logprobs", "prompt_logprobs"}
_IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}
# Features that are missing, each with the value that does not ask for it.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}
Count = Annotated[Integer, Field(ge=0)]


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

    @classmethod
    def read(cls, body: Any) -> tuple[Self, dict[str, Any]]:
        """The body, and its keywords for `SamplingParams`. A null is as good as no field."""
        if not isinstance(body, Mapping):
            raise InputError(f"the body must be a JSON object, not {reprlib.repr(body)}")
        own, sampling = {}, {}
        for name, value in body.items():
            if value is None or name in _IGNORED:
                continue
            if name in cls.model_fields:
                own[name] = value
            elif name in _SAMPLING:
                sampling[name] = value
            elif name not in _NEUTRAL:
                close = difflib.get_close_matches(
                    name[:80], [*cls.model_fields, *_SAMPLING], 1, 0.75
                )
                remedy = f"did you mean {close[0]!r}?" if close else "leave it out"
                raise InputError(f"the field {name!r:.80} is not supported: {remedy}")
            elif value != _NEUTRAL[name]:
                raise InputError(f"{name}={reprlib.repr(value)} is not supported: leave it out")
        checked = cls(**own)
        if (schema := checked.schema_asked_for()) is not None:
            if "structured_outputs" in sampling:
                raise InputError("give response_format or structured_outputs, not both")
            sampling["structured_outputs"] = {"json": schema}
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
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, value: Any) -> Any:
        def is_one(item: Any) -> bool:
            return isinstance(item, str) or (
                isinstance(item, list) and all(type(token) is int for token in item)
            )

        if is_one(value):
            return [value]
        if not isinstance(value, list) or not all(map(is_one, value)):
            raise ValueError("should be a text, a list of token ids, or a list of either")
        if len(value) > MAX_PROMPTS:
            raise ValueError(f"a request takes at most {MAX_PROMPTS} prompts: send several")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens=0 asks for nothing: raise it, or set echo")
        if self.stream and self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs cannot be streamed: leave stream out")
        return self


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: Integer | None = Field(default=None, ge=1)
    max_completion_tokens: Integer | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: set that to true")
        return self


def sampling_params(**values: Any) -> SamplingParams:
    params = SamplingParams(**values)
    if len(params.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in params.stop):
        raise InputError(
            f"stop takes at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters"
        )
    return params
