"""How one request chooses its tokens and when it ends."""

import json
from dataclasses import dataclass, fields
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from jaxbatch.errors import InputError
from jaxbatch.validation import Integer, Options, Real
from jaxbatch.vllm_arguments import without_vllm_arguments

TokenId = Annotated[Integer, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Bias = Annotated[Real, Field(ge=-100, le=100)]
MAX_STRUCTURE_BYTES = 1 << 20
MAX_SAMPLES = 1 << 16


class RequestOptions(Options):
    @classmethod
    def _respelt(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_vllm_arguments("request", values, cls.model_fields)


@dataclass(init=False)
class StructuredOutputsParams:
    """What the text must match. Give one of the first five."""

    json: Any = None  # a schema, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark's syntax or GBNF
    json_object: bool | None = None
    whitespace_pattern: str | None = None  # between the parts of JSON

    def __init__(self, **forms: Any) -> None:
        known = [field.name for field in fields(self)]
        for name, form in without_vllm_arguments("request", forms, known).items():
            if name not in known:
                raise InputError(f"unknown option {name!r:.80}: {_ONE_STRUCTURE}")
            setattr(self, name, form)

    def as_dict(self) -> dict[str, Any]:
        """The dict with one key that `SamplingParams.structured_outputs` holds."""
        schema = json.loads(self.json) if isinstance(self.json, str) else self.json
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        if self.json_object and schema is None:
            schema = {"type": "object"}
        if self.whitespace_pattern is not None and isinstance(schema, dict):
            schema = schema | {"x-guidance": {"whitespace_pattern": self.whitespace_pattern}}
        forms = {
            "json": schema,
            "regex": self.regex,
            "choice": self.choice,
            "grammar": self.grammar,
        }
        given = {kind: form for kind, form in forms.items() if form is not None}
        match list(given.items()):
            case [("json", dict())] | [("regex" | "grammar", str())]:
                return given
            case [("choice", [*texts])] if texts and all(isinstance(t, str) for t in texts):
                return given
        raise ValueError(_ONE_STRUCTURE)


GuidedDecodingParams = StructuredOutputsParams  # vLLM's earlier name
_ONE_STRUCTURE = (
    "give one of {'json': schema}, {'regex': pattern}, {'choice': [texts]}, {'grammar': text}"
)


class SamplingParams(RequestOptions):
    """Names, defaults and meanings follow vLLM's."""

    n: Integer = Field(default=1, ge=1, le=MAX_SAMPLES)
    """Samples for the prompt. They share its pages."""
    max_tokens: Integer | None = Field(default=16, ge=1)
    """Most tokens in a sample. None: as many as fit."""
    min_tokens: Integer = Field(default=0, ge=0)
    """Tokens before EOS, a stop token or a stop string may end a sample."""
    temperature: Real = Field(default=1.0, ge=0, le=1e6)
    """0 is greedy."""
    top_k: Integer = Field(default=0, ge=-1)
    """Keep the k likeliest tokens. 0 or -1: all."""
    top_p: Real = Field(default=1.0, gt=0, le=1)
    """Keep the fewest likeliest tokens whose probabilities sum to this."""
    min_p: Real = Field(default=0.0, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""
    seed: Integer | None = None
    """None: drawn from the engine's seed and a count of submissions."""
    presence_penalty: Real = Field(default=0.0, ge=-2, le=2)
    """Subtracted from the logit of each token already in the output."""
    frequency_penalty: Real = Field(default=0.0, ge=-2, le=2)
    """Subtracted once for each time that the token is in the output."""
    repetition_penalty: Real = Field(default=1.0, ge=1e-6, le=1e6)
    """Divides the positive and multiplies the negative logits of tokens in prompt or output."""
    logit_bias: Annotated[dict[TokenId, Bias], Field(fail_fast=True)] | None = None
    """Added to the logits of these tokens."""
    allowed_token_ids: Annotated[list[TokenId], Field(min_length=1, fail_fast=True)] | None = None
    """The only tokens that may be sampled."""
    bad_words: list[Text] = Field(default_factory=list, fail_fast=True)
    """Words whose tokens may not be completed, with or without a space before them."""
    stop: list[Text] = Field(default_factory=list, fail_fast=True)
    """Strings that end a sample. The text ends before them."""
    stop_token_ids: list[TokenId] = Field(default_factory=list, fail_fast=True)
    """Tokens that end a sample, beside the model's EOS tokens."""
    ignore_eos: bool = False
    """Go on past the model's EOS tokens."""
    include_stop_str_in_output: bool = False
    """End the text with the stop string or stop token."""
    detokenize: bool = True
    """False: token ids alone, and no text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    spaces_between_special_tokens: bool = True
    """Keep the space that some tokenizers put between two special tokens."""
    truncate_prompt_tokens: Integer | None = Field(default=None, ge=-1)
    """Keep only so many of the prompt's last tokens. -1: as many as leave room for the output."""
    logprobs: Integer | None = Field(default=None, ge=-1)
    """Report each output token's logprob, and those of this many likeliest tokens. -1: all."""
    prompt_logprobs: Integer | None = Field(default=None, ge=-1)
    """The same for each prompt token."""
    structured_outputs: dict[str, Any] | None = None
    """What the text must match: {"json": schema}, or likewise a regex, choice or grammar."""

    @property
    def is_constrained(self) -> bool:
        return bool(self.structured_outputs or self.allowed_token_ids or self.bad_words)

    def clone(self) -> Self:
        return self.model_copy(deep=True)

    @classmethod
    def _respelt(cls, values: dict[str, Any]) -> dict[str, Any]:
        if (guided := values.pop("guided_decoding", None)) is not None:
            if values.get("structured_outputs") is not None:
                raise InputError("give guided_decoding or structured_outputs, not both")
            values["structured_outputs"] = guided
        if values.get("best_of") == values.get("n"):  # it picks all of its samples
            values.pop("best_of", None)
        return super()._respelt(values)

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _read_structure(cls, value: Any) -> Any:
        if isinstance(value, dict):
            value = StructuredOutputsParams(**{str(key): form for key, form in value.items()})
        if not isinstance(value, StructuredOutputsParams):
            return value
        try:
            text = json.dumps(value.as_dict(), ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"should hold only JSON: {error}") from None
        if len(text) > MAX_STRUCTURE_BYTES:
            raise ValueError(f"has {len(text)} bytes, over the limit of {MAX_STRUCTURE_BYTES}")
        return json.loads(text)  # a copy, which the caller cannot change

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.structured_outputs and self.ignore_eos:
            raise ValueError("structured_outputs ends a sample with EOS: drop ignore_eos")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need the text: drop detokenize=False")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens=0 leaves no prompt: raise it, or give -1")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}: "
                "lower the first or raise the second"
            )
        return self


class BeamSearchParams(RequestOptions):
    beam_width: Integer = Field(ge=1)
    """Beams that are kept at each step, and outputs that are returned."""
    max_tokens: Integer = Field(ge=1)
    """Most tokens in an output."""
    ignore_eos: bool = False
    """Go on past the model's EOS tokens."""
    temperature: Real = Field(default=0.0, ge=0, le=0)
    """Only 0: the search is by the model's own logprobs."""
    length_penalty: Real = Field(default=1.0, ge=-10, le=10)
    """Outputs are ranked by their logprob, divided by their length to this power."""
