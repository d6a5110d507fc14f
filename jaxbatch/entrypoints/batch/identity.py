"""Which job an output belongs to. Each row's `id` says so, and no other file is needed.

Users keep outputs across releases. Whatever changes these digests or the seeds of rows needs a new
`FORMAT_VERSION`, and outputs of the earlier ones must still resume.
"""

import hashlib
import json
import re
from typing import Any, NamedTuple

from jaxbatch.config import EngineConfig
from jaxbatch.llm import LLM

FORMAT_VERSION = 1
_ROW_ID = re.compile(r"batch_req_v1_([0-9a-f]{10})([0-9a-f]{10})([0-9a-f]{10})_([1-9][0-9]{0,17})")
ANY_VERSION = re.compile(r"batch_req_v([0-9]{1,9})_")
_IGNORED_KEYS = ("_", "transformers_version", "dtype", "torch_dtype")


class Identity(NamedTuple):
    """Short digests. They are kept apart so that a refusal can say which one differs."""

    input: str
    settings: str
    model: str = ""  # unknown until it has loaded

    @property
    def prefix(self) -> str:
        return f"batch_req_v{FORMAT_VERSION}_{''.join(self)}"

    def row_id(self, number: int) -> str:
        return f"{self.prefix}_{number}"


def parse_row_id(row_id: str) -> tuple[Identity, int] | None:
    match = _ROW_ID.fullmatch(row_id)
    return (Identity(*match.group(1, 2, 3)), int(match[4])) if match else None


def identify_job(input_digest: str, config: EngineConfig, flags: dict[str, Any]) -> Identity:
    """`flags`: those that change what a row means, unless they are left at their defaults."""
    return Identity(input_digest[:10], _digest([config.seed, config.logprobs_mode, flags]))


def identify_model(llm: LLM, config: EngineConfig) -> str:
    """By content. The config is as it is stored, since transformers adds keys as it grows."""
    engine = llm._engine
    stored = engine.source.folder.read_json("config.json") | config.hf_overrides
    shape = {key: value for key, value in stored.items() if not key.startswith(_IGNORED_KEYS)}
    tokenizer = engine.checker.tokenizer
    text = tokenizer and [tokenizer.inner.get_vocab(), tokenizer.inner.chat_template]
    parts = [shape, engine.weights_hash(), text, sorted(engine.checker.eos_token_ids)]
    return _digest([*parts, engine.sampling_defaults] if engine.sampling_defaults else parts)


def row_seed(engine_seed: int, custom_id: object) -> int:
    return int.from_bytes(hashlib.sha256(f"{engine_seed:x} {custom_id}".encode()).digest()[:7])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:10]
