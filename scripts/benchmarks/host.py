"""Measures the host's CPU time for a step, which is what a GPU can wait on. The model is tiny and
random, so this needs no network.

    scripts/run python scripts/benchmarks/host.py [CASE ...]

A case is some of the names below, joined by "+", such as `stages+8` or `churn+waiting`. Without
any, 256 sequences decode greedily on one device, without text, and none of them ends.

The time is that of all Python threads but this script's, plus this script's time in `submit`
and `result`, which builds the text and the logprobs: `churn+text` shows their cost.
Waiting costs no CPU time. XLA's own threads are left out: on a CPU they are the device. Also left
out are windows in which a program compiles, and taking in the first requests.
"""

import argparse
import gc
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
from tokenizers import ByteLevelBPETokenizer

from jaxbatch import LLM, RequestHandle, SamplingParams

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
ENGINE = {"load_format": "dummy", "max_num_batched_tokens": 1024, "max_model_len": 8192}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}
# Each changes the engine's options, the sampling parameters or the traffic.
CASES: dict[str, dict[str, dict[str, Any]]] = {
    "steady": {},
    "8": {"traffic": {"running": 8}},
    "churn": {"traffic": {"churn": True}},  # outputs of 32 to 480 tokens, each replaced at its end
    "waiting": {"traffic": {"waiting": 100_000}},
    "context": {"traffic": {"prompt": 2048}},
    "room": {"engine": {"max_model_len": 1 << 20}},
    "idle": {"traffic": {"idle": True}},  # the device has nothing to compute: see `compile_idle`
    "stages": {"engine": {"pipeline_parallel_size": 2}},
    "host-pages": {"engine": {"num_host_pages": 40_000}},
    "worker": {"traffic": {"worker": True}, "engine": {"num_micro_batches": 2}},
    "text": {"engine": {"skip_tokenizer_init": False}},
    "stream": {"traffic": {"stream": True}},  # a thread reads every request's deltas
    "stop": {"engine": {"skip_tokenizer_init": False}, "params": {"stop": "never seen"}},
    "top-p": {"params": {"temperature": 1, "top_p": 0.9}},
    "logprobs": {"params": {"logprobs": 5}},
    "drafts": {"engine": {"speculative_config": NGRAMS}},
}
WINDOWS = 7
COMPILE = jax.stages.Lowered.compile


def write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(MODEL))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([__file__], vocab_size=MODEL["vocab_size"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


class Traffic:
    """Keeps a number of requests open."""

    def __init__(self, llm: LLM, traffic: dict[str, Any], params: dict[str, Any]) -> None:
        self._llm, self._traffic, self._params, self._rng = llm, traffic, params, random.Random(0)
        self._own_seconds = 0.0
        llm._engine.loop.hold()
        self._handles = deque(
            self._submit() for _ in range(traffic["running"] + traffic["waiting"])
        )
        llm._engine.loop.release()
        if traffic["stream"]:
            threading.Thread(target=deque, args=(zip(*self._handles), 0), daemon=True).start()

    def run(self, steps: int) -> dict[str, float]:
        """What the counters and the clocks gain in about so many steps."""
        before, oldest = self._read(), 2 * self._traffic["running"]
        while self._llm.stats()["steps"] < before["steps"] + steps:
            time.sleep(0.02)
            for handle in [h for h in islice(self._handles, oldest) if h.done()]:
                self._timed(handle.result)
                self._handles.remove(handle)
                self._handles.append(self._submit())
        return {name: value - before[name] for name, value in self._read().items()}

    def _read(self) -> dict[str, float]:
        others = {t.ident for t in threading.enumerate()} - {threading.get_ident(), None}
        seconds = sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in others)
        return self._llm.stats() | {"seconds": seconds + self._own_seconds}

    def _submit(self) -> RequestHandle:
        prompt = self._rng.choices(range(MODEL["vocab_size"]), k=self._traffic["prompt"])
        length = self._rng.randint(32, 480) if self._traffic["churn"] else 5000
        params = SamplingParams(max_tokens=length, ignore_eos=True, **self._params)
        return self._timed(self._llm.submit, {"prompt_token_ids": prompt}, params)

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments)
        self._own_seconds += time.thread_time() - start
        return result


def start_worker(stack: ExitStack, folder: str) -> str:
    command = [sys.executable, "-m", "jaxbatch", "worker", "--model", folder]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    worker = stack.enter_context(subprocess.Popen([*command, "--listen", "127.0.0.1:0"], **pipes))
    stack.callback(worker.kill)
    return next(m[1] for line in worker.stdout if (m := re.search(r"listening on (\S+)", line)))


def compile_idle(lowered: jax.stages.Lowered, options: Any) -> jax.stages.Compiled:
    """A program that takes, donates and returns the same arrays, and computes nothing. Launching it
    costs the host as much. But like a GPU, it leaves the host's cores and caches alone."""
    real, (arguments, _) = COMPILE(lowered, options), lowered.args_info
    donated = [i for i, own in enumerate(arguments) if any(x.donated for x in jax.tree.leaves(own))]

    def idle(*arrays: Any) -> Any:
        spare = jax.tree.leaves([arrays[index] for index in donated])

        def result(wanted: jax.ShapeDtypeStruct) -> jax.Array:
            for index, array in enumerate(spare):
                if (array.shape, array.dtype) == (wanted.shape, wanted.dtype):
                    return spare.pop(index)
            return jnp.zeros(wanted.shape, wanted.dtype)

        return jax.tree.map(result, lowered.out_info)

    sharding = jax.tree.leaves(real.output_shardings)[0]
    shardings = {"in_shardings": sharding, "out_shardings": sharding}
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    jitted = jax.jit(idle, donate_argnums=donated, keep_unused=True, **shardings)
    return COMPILE(jitted.lower(*shapes), options)


def measure(folder: str, case: str, steps: int) -> str:
    engine, params = ENGINE | {"skip_tokenizer_init": True}, {"temperature": 0}
    traffic = {"running": 256, "waiting": 0, "prompt": 32}
    traffic |= dict.fromkeys(("churn", "stream", "worker", "idle"), False)
    for name in case.split("+"):
        for part, own in (("engine", engine), ("params", params), ("traffic", traffic)):
            own |= CASES[name].get(part, {})
    with ExitStack() as stack:
        if traffic["idle"]:
            stack.enter_context(patch.object(jax.stages.Lowered, "compile", compile_idle))
        workers = [start_worker(stack, folder)] if traffic["worker"] else []
        # Each micro-batch, and so each step, has that many sequences.
        traffic["running"] *= (stages := engine.get("pipeline_parallel_size", 1) + len(workers))
        engine["hf_overrides"] = {"num_hidden_layers": stages}
        options = engine | {"max_num_seqs": traffic["running"], "workers": workers}
        llm = stack.enter_context(LLM(folder, num_pages=128 * traffic["running"], **options))
        run = Traffic(llm, traffic, params).run
        gc.collect()  # or the debt of starting up would fall due in a window
        while llm.stats()["scheduled_tokens"] < traffic["running"] * (traffic["prompt"] + 1):
            run(20)
        while (gained := run(20))["scheduled_tokens"] > 2 * gained["generated_tokens"] + 1000:
            pass  # prompts are still being computed
        run(steps * 4 if traffic["churn"] else 20)
        windows = []
        while len(windows) < WINDOWS:
            if not (gained := run(steps))["compilations"]:
                windows.append(gained)
    times = sorted(1e3 * window["seconds"] / window["steps"] for window in windows)
    tokens = statistics.mean(window["generated_tokens"] / window["steps"] for window in windows)
    spread = f"{times[0]:.2f} to {times[-1]:.2f}"
    padding = statistics.mean(window["padded_tokens"] / window["steps"] for window in windows)
    work = f"{tokens:.0f} tokens sampled and {padding:.0f} of padding"
    return f"{statistics.median(times):.2f} ms a step ({spread}), with {work}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nNames: {', '.join(CASES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--steps", type=int, default=64, help="in each timed window")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        for case in args.cases:
            print(f"{case}: {measure(folder, case, args.steps)}", flush=True)


if __name__ == "__main__":
    main()
