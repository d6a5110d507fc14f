"""How one request chooses its tokens and when it ends."""

import json
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from jaxbatch.validation import Integer, Options, Real

TokenId = Annotated[Integer, Field(ge=0)]
MAX_STRUCTURE_BYTES = 1 << 20


class SamplingParams(Options):
    """Names, defaults and meanings follow vLLM's."""

    n: Integer = Field(default=1, ge=1)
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
    logit_bias: dict[TokenId, Annotated[Real, Field(ge=-100, le=100)]] | None = None
    """Added to the logits of these tokens."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a sample. The text ends before them."""
    stop_token_ids: list[TokenId] = Field(default_factory=list)
    """Tokens that end a sample, beside the model's EOS tokens."""
    ignore_eos: bool = False
    """Go on past the model's EOS tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: Integer | None = Field(default=None, ge=0)
    """Report each output token's logprob, and those of this many likeliest tokens."""
    prompt_logprobs: Integer | None = Field(default=None, ge=0)
    """The same for each prompt token."""
    structured_outputs: dict[str, Any] | None = None
    """What the text must match: {"json": schema}, {"regex": pattern} or {"choice": [texts]}."""

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("structured_outputs")
    @classmethod
    def _read_structure(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value is None:
            return None
        try:  # a copy, which the caller cannot change
            text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            given = {kind: form for kind, form in json.loads(text).items() if form is not None}
            if isinstance(given.get("json"), str):
                given["json"] = json.loads(given["json"])
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"should hold only JSON: {error}") from None
        if len(text) > MAX_STRUCTURE_BYTES:
            raise ValueError(f"has {len(text)} bytes, over the limit of {MAX_STRUCTURE_BYTES}")
        match list(given.items()):
            case [("json", dict())] | [("regex", str())]:
                return given
            case [("choice", [*texts])] if texts and all(isinstance(t, str) for t in texts):
                return given
        raise ValueError("give one of {'json': schema}, {'regex': pattern}, {'choice': [texts]}")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.structured_outputs and self.ignore_eos:
            raise ValueError("structured_outputs ends a sample with EOS: drop ignore_eos")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}: "
                "lower the first or raise the second"
            )
        return self


class BeamSearchParams(Options):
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
