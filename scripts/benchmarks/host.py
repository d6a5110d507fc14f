"""Measures the host's CPU time for each step of the model, which is what a GPU can wait on. The
model is tiny and random, so this needs no network.

    python scripts/benchmarks/host.py [--text no yes] [--waiting 0 100000] [--traffic steady churn]

"steady": no sequence ends. "churn": outputs have 32 to 480 tokens, and each request that ends is
replaced. A plan for so small a model stands for up to 32 steps, and one for a larger model for
fewer: `--plan-steps` sets the limit.

All CPU time of the process is reported, in three parts:

- host: the loop's thread (scheduling, packing, dispatch, reading results, transcripts, text),
  and the caller's time in `submit`. Waits for the device cost no CPU time.
- XLA: all other threads. On a CPU they are the device, and what they spend on starting a program
  cannot be told from the model's arithmetic.
- polling: this script's own.

Left out are windows in which a program compiles, and taking in the first requests. Nobody reads a
stream. A garbage collection counts in the thread that sets it off.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from itertools import islice, product
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # runs without being installed

from jaxbatch import LLM, SamplingParams, records

MODEL = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "max_position_embeddings": 1 << 20,
}
PROMPT_TOKENS = 32
WINDOWS = 5


def write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(MODEL))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([__file__], vocab_size=MODEL["vocab_size"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


class Traffic:
    """Keeps a number of requests open."""

    def __init__(self, llm: LLM, args: argparse.Namespace, churn: bool, count: int) -> None:
        self._llm, self._args, self._churn, self._rng = llm, args, churn, random.Random(0)
        self.submit_seconds = 0.0
        llm._engine.loop.hold()
        self._handles = deque(self._submit() for _ in range(count))
        llm._engine.loop.release()

    def run(self, steps: int) -> None:
        end = self._llm.stats()["steps"] + steps
        while self._llm.stats()["steps"] < end:
            time.sleep(0.01)
            for handle in [h for h in islice(self._handles, 2 * self._args.running) if h.done()]:
                self._handles.remove(handle)
                self._handles.append(self._submit())

    def _submit(self):
        prompt = self._rng.choices(range(MODEL["vocab_size"]), k=PROMPT_TOKENS)
        length = self._rng.randint(32, 480) if self._churn else None
        params = SamplingParams(max_tokens=length, ignore_eos=True, **json.loads(self._args.params))
        start = time.thread_time()
        handle = self._llm.submit({"prompt_token_ids": prompt}, params)
        self.submit_seconds += time.thread_time() - start
        return handle


class Pauses(list[float]):
    """The garbage collector's, in any thread: each stops the loop."""

    def __call__(self, phase: str, _: object) -> None:
        if phase == "start":
            self._start = time.thread_time()
        else:
            self.append(time.thread_time() - self._start)


def measure(llm: LLM, args: argparse.Namespace, kind: str, waiting: int) -> str:
    traffic = Traffic(llm, args, kind == "churn", args.running + waiting)
    gc.collect()  # or the debt of starting up would fall due in a window
    traffic.run(args.steps // 2)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "jaxbatch")
    clock = time.pthread_getcpuclockid(thread.ident)

    def read() -> dict[str, float]:
        loop, caller, submit = time.clock_gettime(clock), time.thread_time(), traffic.submit_seconds
        xla = time.process_time() - loop - caller
        return llm.stats() | {"host": loop + submit, "XLA": xla, "polling": caller - submit}

    gc.callbacks.append(pauses := Pauses())
    total, windows, longest = Counter(), [], 0.0
    while len(windows) < WINDOWS:
        pauses.clear()
        before = read()
        traffic.run(args.steps // WINDOWS)
        gained = {name: value - before[name] for name, value in read().items()}
        if not gained["compilations"]:
            total.update(gained)
            longest = max([longest, *pauses])
            windows.append(1e3 * gained["host"] / gained["steps"])
    gc.callbacks.remove(pauses)
    host, xla, polling = (1e3 * total[name] / total["steps"] for name in ("host", "XLA", "polling"))
    return (
        f"host {host:.3f} ms a step ({min(windows):.3f} to {max(windows):.3f}), XLA {xla:.2f}, "
        f"polling {polling:.2f}; {total['generated_tokens'] / total['steps']:.0f} tokens a step; "
        f"longest collection {1e3 * longest:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--running", type=int, default=256)
    parser.add_argument("--waiting", type=int, nargs="+", default=[0, 100_000])
    for flag, choices in (("--traffic", ["steady", "churn"]), ("--text", ["no", "yes"])):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--plan-steps", type=int, nargs="+", default=[32], help="at most")
    parser.add_argument("--max-model-len", type=int, default=2048, help="widens the page table")
    parser.add_argument("--params", default='{"temperature": 0}', help="of sampling, as JSON")
    parser.add_argument("--steps", type=int, default=600, help="that are timed")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        cases = product(args.plan_steps, args.traffic, args.text, args.waiting)
        for plan_steps, kind, text, waiting in cases:
            records.MOST_REPEATS = plan_steps - 1
            with LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=text == "no",
                max_num_seqs=args.running,
                max_num_batched_tokens=1024,
                max_model_len=args.max_model_len,
            ) as llm:
                case = f"{plan_steps} steps a plan, {kind}, text {text}, {waiting} waiting"
                print(f"{case}: {measure(llm, args, kind, waiting)}", flush=True)


if __name__ == "__main__":
    main()
