"""Long contexts on a narrow GLM-5.3-Flash with random weights, in float32.

    scripts/run python scripts/benchmarks/hybrid.py room
    scripts/run python scripts/benchmarks/hybrid.py long

`room` times decode steps at 4,096 tokens, with room for 8,192 and for 1,048,576. The engines take
turns, so that a machine whose speed wavers treats them alike. `long` runs one long request in a
process of its own for each length, and reports the peak memory.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jaxbatch import LLM, SamplingParams

NARROW = {
    "vocab_size": 1024,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,  # three of KDA, and one of sparse MLA with experts
    "linear_num_heads": 2,
    "linear_head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_kpool": 4,
    "index_topk": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
CONTEXT, STEPS, PAGE_SIZE = 4096, 128, 16


def engine(folder: str, room: int, sequences: int) -> LLM:
    """The pool holds all the sequences at `CONTEXT`, and one that fills the room."""
    return LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        dtype="float32",
        max_model_len=room,
        max_num_seqs=sequences,
        page_size=PAGE_SIZE,
        num_pages=-(-max(room, 2 * CONTEXT * sequences) // PAGE_SIZE),
    )


def prompt(length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.choices(range(NARROW["vocab_size"]), k=length)}


def step_seconds(llm: LLM, sequences: int) -> float:
    """Timed while the last request decodes. The others run for longer, so all are in each step."""
    params = SamplingParams(temperature=0, max_tokens=CONTEXT - 1, ignore_eos=True)
    handles = [llm.submit(prompt(CONTEXT), params) for _ in range(sequences)]

    def mark(after: int) -> tuple[float, int]:
        while (steps := llm.stats()["steps"]) < after:
            time.sleep(0.02)
        return time.perf_counter(), steps

    next(iter(handles[-1]))
    start, first = mark(llm.stats()["steps"] + 8)
    end, last = mark(first + STEPS)
    for handle in handles:
        handle.abort()
    for handle in handles:
        handle.result()
    return (end - start) / (last - first)


def room(folder: str, repeats: int) -> None:
    for sequences in (1, 16):
        with (
            engine(folder, 1 << 13, sequences) as small,
            engine(folder, 1 << 20, sequences) as large,
        ):
            runs = [
                [step_seconds(e, sequences) for e in (small, large)] for _ in range(repeats + 1)
            ]
        few, many = (1e3 * statistics.median(each) for each in zip(*runs[1:]))  # the first compiles
        ratios = ", ".join(f"{b / a:.2f}" for a, b in runs[1:])
        print(
            f"{sequences} sequences: {few:.2f} ms a step with room for 8,192 tokens, "
            f"{many:.2f} ms with room for 1,048,576: {many / few:.2f}x ({ratios})"
        )


def one_request(folder: str, length: int) -> str:
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    with engine(folder, length + params.max_tokens, 1) as llm:
        llm.generate(prompt(512 + length % 512), params, use_tqdm=False)  # compiles
        start = time.perf_counter()
        (result,) = llm.generate(prompt(length), params, use_tqdm=False)
        seconds = time.perf_counter() - start
        runner = llm._engine.loop.core.executor
        pages = runner.capacity.num_pages * runner.setup.footprint.page_bytes
        programs = runner.programs.compiled.values()
        temporaries = max(program.memory_analysis().temp_size_in_bytes for program in programs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return (
        f"{length} + {len(result.outputs[0].token_ids)} tokens: {seconds:.1f} s; pages "
        f"{pages / 2**20:.1f} MiB, temporaries {temporaries / 2**20:.1f} MiB, "
        f"process {peak:.0f} MiB"
    )


def long(folder: str) -> None:
    for length in (25_000, 50_000, 100_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(one_request, folder, length).result(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["room", "long"])
    parser.add_argument("--repeats", type=int, default=3, help="of room")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": "glm5_next", "text_config": NARROW}
        Path(folder, "config.json").write_text(json.dumps(config))
        if arguments.benchmark == "room":
            room(folder, arguments.repeats)
        else:
            long(folder)


if __name__ == "__main__":
    main()
