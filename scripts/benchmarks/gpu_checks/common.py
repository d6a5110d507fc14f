"""The model's shape, the workloads, timing and the output file. Peers use it too, without JAX."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

NO_GPU = 3  # an exit status
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
QWEN3_32B = LLAMA_8B | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}
QWEN3_30B_A3B = QWEN3_32B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
TINY = LLAMA_8B | {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
# Decodes greedily from prompts of token ids, so many tokens each, and waits for them.
Generate = Callable[[list[list[int]], int], object]


class Workload(NamedTuple):
    requests: int
    prompt_tokens: int
    output_tokens: int  # 1: the prefill is what is timed

    @property
    def name(self) -> str:
        return f"{self.requests} x ({self.prompt_tokens} in, {self.output_tokens} out)"

    @property
    def prompts(self) -> list[list[int]]:
        own = range(self.prompt_tokens)
        return [[(7 * row + i) % 200 + 3 for i in own] for row in range(self.requests)]


MANY = Workload(256, 128, 128)


class Run(NamedTuple):
    part: str
    tiny: bool
    output: Path

    @property
    def model(self) -> dict[str, Any]:
        return TINY if self.tiny else LLAMA_8B

    @property
    def workloads(self) -> list[Workload]:
        if self.tiny:
            return [Workload(2, 4, 32), Workload(1, 8, 1)]
        # The last passes through the most buckets, and so compiles longest.
        return [Workload(1, 128, 128), Workload(32, 128, 128), Workload(1, 4096, 1), MANY]

    def record(self, text: str, **figures: Any) -> None:
        print(text, flush=True)
        with self.output.open("a") as file:
            file.write(json.dumps({"part": self.part, "text": text, **figures}) + "\n")

    def read(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.output.read_text().splitlines()))

    def time_workloads(self, generate: Generate, part: slice = slice(None)) -> None:
        """A decode step's time is what the tokens after the first add."""
        for workload in self.workloads[part]:
            count, prompt, length = workload
            seconds = step = median_seconds(partial(generate, workload.prompts, length))
            if length > 1:
                first = median_seconds(partial(generate, workload.prompts, 1), repeats=1)
                step = (seconds - first) / (length - 1)
            rate = count * (length if length > 1 else prompt) / seconds
            self.record(
                f"{workload.name}: {rate:,.1f} tokens/s, a step takes {1e3 * step:.2f} ms",
                workload=workload.name,
                tokens_per_second=rate,
                step_ms=1e3 * step,
            )


def median_seconds(call: Callable[[], object], repeats: int = 3) -> float:
    call()  # compiles
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


@contextmanager
def model_folder(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        yield folder
