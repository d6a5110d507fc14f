"""An LLM inference engine in JAX."""

from jaxbatch.engine.handle import RequestHandle
from jaxbatch.errors import EngineError, InputError
from jaxbatch.llm import LLM
from jaxbatch.outputs import CompletionOutput, Logprob, RequestOutput
from jaxbatch.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "InputError",
    "Logprob",
    "RequestHandle",
    "RequestOutput",
    "SamplingParams",
]
