"""An LLM inference engine in JAX."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxbatch.engine.output.handle import RequestHandle
from jaxbatch.errors import EngineError, InputError
from jaxbatch.inputs import TextPrompt, TokensPrompt
from jaxbatch.llm import LLM
from jaxbatch.lora.request import LoRARequest
from jaxbatch.modules import (
    add_lora,
    export_lora,
    export_weights,
    load_lora,
    load_model,
    register_model,
    save_lora,
    save_model,
)
from jaxbatch.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestOutput,
)
from jaxbatch.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from jaxbatch.layers import Attention, DecoderLayer, GatedMLP, Linear, RMSNorm
    from jaxbatch.models.causal_lm import CausalLM

# jaxbatch needs no PyTorch, but transformers would announce that "models won't be available".
logging.getLogger("transformers").addFilter(lambda r: "PyTorch was not found" not in str(r.msg))

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Attention",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CausalLM",
    "CompletionOutput",
    "DecoderLayer",
    "EngineError",
    "GatedMLP",
    "InputError",
    "Linear",
    "LoRARequest",
    "Logprob",
    "RMSNorm",
    "RequestHandle",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "add_lora",
    "export_lora",
    "export_weights",
    "load_lora",
    "load_model",
    "register_model",
    "save_lora",
    "save_model",
]


def __getattr__(name: str) -> Any:
    """The parts of a family are imported when they are asked for, because they import JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxbatch' has no attribute {name!r}")
    module = "models.causal_lm" if name == "CausalLM" else "layers"
    return getattr(import_module(f"jaxbatch.{module}"), name)
