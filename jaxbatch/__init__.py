"""An LLM inference engine in JAX."""

from jaxbatch.engine.handle import RequestHandle
from jaxbatch.errors import EngineError, InputError
from jaxbatch.llm import LLM
from jaxbatch.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestOutput,
)
from jaxbatch.sampling_params import BeamSearchParams, SamplingParams

__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EngineError",
    "InputError",
    "Logprob",
    "RequestHandle",
    "RequestOutput",
    "SamplingParams",
]
