"""The server beside the library on `mixed`, and under a crowd of which a third disconnects.

    scripts/run python scripts/benchmarks/server.py

Library and server take turns within one run. The clients are bare sockets in this process, so
that they take little of the cores that the server runs on.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from jaxbatch import LLM
from jaxbatch.entrypoints import bench

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.9


def start_server(stack: ExitStack, model: str) -> int:
    """Returns its port, once it is warm."""
    command = [sys.executable, "-m", "jaxbatch", "serve", "--model", model, "--port", "0"]
    for name, value in bench.ENGINE_OPTIONS.items():
        flag = name.replace("_", "-")
        command.append(f"--no-{flag}" if value is False else f"--{flag}={value}")
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    for line in server.stdout:
        if line.startswith("listening on"):
            return int(line.rpartition(":")[2])
    sys.exit("the server has died")


@asynccontextmanager
async def request(port: int, path: str, body: dict | None) -> AsyncIterator[asyncio.StreamReader]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body) if body else ""
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close"
    writer.write(f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    try:
        yield reader
    finally:
        writer.close()


def completion(prompt: list[int], length: int, stream: bool) -> dict:
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    return body | {"stream": stream, "stream_options": {"include_usage": True}}


async def complete(port: int, prompt: list[int], length: int, stream: bool) -> None:
    async with request(port, "/v1/completions", completion(prompt, length, stream)) as reader:
        response = await reader.read()
    if b'"completion_tokens":%d,' % length not in response:
        raise RuntimeError(f"a response lacks its {length} tokens: {response[-300:]!r}")


async def metrics(port: int) -> Counter[str]:
    async with request(port, "/metrics", None) as reader:
        text = (await reader.read()).decode()
    return Counter({k: float(v) for k, v in re.findall(r"^jaxbatch_(\S+) (\S+)", text, re.M)})


async def time_server(port: int, workload: bench.Workload, stream: bool) -> float:
    start = time.perf_counter()
    await asyncio.gather(*(complete(port, *each, stream) for each in workload))
    return time.perf_counter() - start


def throughput(llm: LLM, port: int, workload: bench.Workload, repeats: int) -> bool:
    timers = {
        "library": lambda workload: bench.time_workload(llm, workload),
        "server": lambda workload: asyncio.run(time_server(port, workload, stream=False)),
        "streamed": lambda workload: asyncio.run(time_server(port, workload, stream=True)),
    }
    for timer in timers.values():
        timer([(prompt[:16], 4) for prompt, _ in workload])
    runs = [{name: timer(workload) for name, timer in timers.items()} for _ in range(repeats)]
    rates = {name: [bench.output_tokens(workload) / run[name] for run in runs] for name in timers}
    shares = {
        n: statistics.median(r) / statistics.median(rates["library"]) for n, r in rates.items()
    }
    for name, each in rates.items():
        spread = f"({min(each):.1f}-{max(each):.1f})"
        print(f"{name:10}{statistics.median(each):7.1f} tokens/s {spread}  {shares[name]:.2f}x")
    return min(shares.values()) >= TARGET


async def crowd(port: int, vocab_size: int, count: int) -> bool:
    """Those that leave ask for much, and go after their first token or at a random moment."""
    rng = random.Random(0)

    async def client(index: int, prompt: list[int]) -> None:
        stream = index % 2 == 0
        if index % 3:
            return await complete(port, prompt, 16, stream)
        async with request(port, "/v1/completions", completion(prompt, 2000, stream)) as reader:
            await (reader.readuntil(b"data: ") if stream else asyncio.sleep(rng.uniform(0, 5)))

    before = await metrics(port)
    workload = bench.make_workload("mixed", vocab_size, count=count)
    await asyncio.gather(*(client(i, prompt[:32]) for i, (prompt, _) in enumerate(workload)))
    for _ in range(100):
        if not (after := await metrics(port))["open_requests"]:
            break
        await asyncio.sleep(0.1)
    answered, left = (
        (after - before)[f'responses_total{{route="/v1/completions",status="{status}"}}']
        for status in (200, 499)
    )
    print(
        f"{count} clients: {answered:.0f} answered, {left:.0f} disconnected; afterwards "
        f"{after['open_requests']:.0f} requests open and {after['pages_in_use']:.0f} pages held"
    )
    return answered + left == count and after["open_requests"] == after["pages_in_use"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3, help="0: only the crowd")
    parser.add_argument("--clients", type=int, default=200)
    args = parser.parse_args()
    with ExitStack() as stack:
        llm = stack.enter_context(LLM(args.model, **bench.ENGINE_OPTIONS))
        vocab_size, port = llm._engine.checker.vocab_size, start_server(stack, args.model)
        fast = True
        if args.repeats:
            llm.warmup()
            fast = throughput(llm, port, bench.make_workload("mixed", vocab_size), args.repeats)
        clean = asyncio.run(crowd(port, vocab_size, args.clients))
    if not (fast and clean):
        sys.exit(f"the server is below {TARGET}x" if clean else "the crowd left something behind")


if __name__ == "__main__":
    main()
