"""What a step costs with experts, against a dense model of the same active size.

    scripts/run python scripts/benchmarks/experts.py

Both are Qwen3 with dummy weights. The dense MLP is as wide as the active experts together. The
engines take turns within one run, so that a machine whose speed wavers treats them alike.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from jaxbatch import LLM
from jaxbatch.entrypoints import bench

VOCAB_SIZE = 1024  # small, so that the head does not hide the layers
TOKENS = 256


def engines(args: argparse.Namespace, folder: Path) -> dict[str, LLM]:
    dense = {
        "model_type": "qwen3",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": args.width,
        "intermediate_size": args.active * args.inner,
        "num_hidden_layers": args.layers,
        "num_attention_heads": args.width // 64,
        "num_key_value_heads": max(args.width // 256, 1),
        "head_dim": 64,
    }
    sparse = dense | {
        "model_type": "qwen3_moe",
        "num_experts": args.experts,
        "num_experts_per_tok": args.active,
        "moe_intermediate_size": args.inner,
    }
    configs = {"dense": dense, "experts": sparse}
    if args.fp8:
        scaling = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        configs["FP8 experts"] = sparse | {"quantization_config": scaling}
    options = {"max_num_seqs": TOKENS, "max_num_batched_tokens": TOKENS, "max_model_len": 512}
    options |= {"page_size": 16, "num_pages": 2 * TOKENS, "enable_prefix_caching": False}
    made = {}
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        made[name] = LLM(folder / name, load_format="dummy", skip_tokenizer_init=True, **options)
    return made


def workloads() -> dict[str, bench.Workload]:
    """With dummy weights, the tokens of one prompt favour the same experts, and others do not."""
    rng = random.Random(0)

    def requests(count: int, prompt: int, output: int) -> bench.Workload:
        return [(rng.choices(range(VOCAB_SIZE), k=prompt), output) for _ in range(count)]

    return {
        f"{TOKENS} tokens of one prompt": requests(4, TOKENS, 1),
        f"{TOKENS} tokens of 32 prompts": requests(4 * 32, TOKENS // 32, 1),
        f"{TOKENS} sequences decoding": requests(TOKENS, 1, 8),
        "1 sequence decoding": requests(1, 1, 32),
    }


def step_seconds(llm: LLM, workload: bench.Workload) -> float:
    """For the workload's full steps. As its requests arrive, a few smaller ones may run first."""
    size = TOKENS if len(workload) > 1 else 1
    steps = sum(len(prompt) + output - 1 for prompt, output in workload) / size
    return bench.time_workload(llm, workload) / steps


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        llms = engines(args, Path(folder))
    for title, workload in workloads().items():
        runs = [
            [step_seconds(llm, workload) for llm in llms.values()] for _ in range(1 + args.repeats)
        ]
        dense, *others = zip(*runs[1:])  # the first run compiles
        line = f"{title}: dense {statistics.median(dense) * 1e3:.1f} ms"
        for name, seconds in zip(list(llms)[1:], others):
            ratios = [ours / theirs for ours, theirs in zip(seconds, dense)]
            line += (
                f"; {name} {statistics.median(seconds) * 1e3:.1f} ms, "
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
            )
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"experts": 64, "active": 4, "width": 1024, "inner": 512, "layers": 4, "repeats": 5}
    for option, default in sizes.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--fp8", action="store_true", help="also time the experts' model in FP8")
    main(parser.parse_args())
