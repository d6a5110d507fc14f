"""Checks a real chat model end to end: its reasoning, its tool calls, and its logprobs.

    scripts/benchmarks/setup_peers
    scripts/run python scripts/tools/check_chat.py [--model NAME]

OpenAI's client asks `jaxbatch serve`, in bfloat16, for each reply whole and streamed. Once the
server has ended, transformers scores the same tokens in float32. The exit status is 1 if a check
fails.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from openai import DefaultHttpxClient, OpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionMessage

HERE = Path(__file__).resolve().parent
ENGINE_FLAGS = ["--dtype=bfloat16", "--max-model-len=1024", "--max-num-seqs=4", "--no-warmup"]
MEAN_ERROR, TIE = 0.02, 0.25  # bounds on logprobs, which allow for bfloat16's rounding
WEATHER = {
    "name": "get_weather",
    "description": "Gives the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
REASON = {
    "messages": [
        {"role": "system", "content": "Think very briefly in <think> tags, then answer."},
        {"role": "user", "content": "What is 17 + 25?"},
    ],
    "enable_thinking": True,
}
CALL = {
    "messages": [{"role": "user", "content": "What is the weather in Lisbon?"}],
    "tools": [{"type": "function", "function": WEATHER}],
    "enable_thinking": False,
}


class Reply(NamedTuple):
    message: ChatCompletionMessage
    finish_reason: str
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


@contextmanager
def served(model: str) -> Iterator[OpenAI]:
    command = [sys.executable, "-m", "jaxbatch", "serve", model, "--port=0", "--api-key=check"]
    with subprocess.Popen(command + ENGINE_FLAGS, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = (line for line in server.stdout or () if line.startswith("listening on"))
            url = next(lines, "").removeprefix("listening on").strip() or sys.exit("no server")
            direct = DefaultHttpxClient(trust_env=False)
            yield OpenAI(base_url=f"{url}/v1", api_key="check", timeout=None, http_client=direct)
        finally:
            server.terminate()


def ask(client: OpenAI, model: str, chat: dict[str, Any], stream: bool) -> Reply:
    fields = {name: chat[name] for name in ("messages", "tools") if name in chat}
    switch = {"enable_thinking": chat["enable_thinking"]}
    response: Any = client.chat.completions.create(
        model=model,
        temperature=0,
        max_tokens=400,
        logprobs=True,
        stream=stream,
        extra_body={"chat_template_kwargs": switch, "return_token_ids": True},
        **fields,
    )
    parts = list(response) if stream else [response]
    prompt = parts[0].prompt_token_ids
    choices = [part.choices[0] for part in parts]
    tokens = [token for choice in choices for token in choice.token_ids]
    logprobs = [entry.logprob for choice in choices for entry in choice.logprobs.content]
    if stream:  # the client's own code joins the deltas
        state = ChatCompletionStreamState()
        for part in parts:
            state.handle_chunk(part)
        response = state.current_completion_snapshot
    return Reply(response.choices[0].message, choices[-1].finish_reason, prompt, tokens, logprobs)


def calls_of(reply: Reply) -> list[tuple[str, Any]]:
    calls: Any = reply.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def passes(name: str, reply: Reply) -> bool:
    content, reasoning = reply.message.content or "", getattr(reply.message, "reasoning", None)
    if name == "call":
        expected = [("get_weather", {"city": "Lisbon"})]
        return reply.finish_reason == "tool_calls" and calls_of(reply) == expected
    answered = reply.finish_reason == "stop" and "think>" not in content
    return answered and (
        "23" in content if name == "result" else bool(reasoning) and "42" in content
    )


def converse(model: str) -> dict[tuple[str, bool], Reply]:
    """By the chat's name, and whether it was streamed."""
    with served(model) as client, ThreadPoolExecutor(6) as pool:

        def both(name: str, chat: dict[str, Any]) -> dict[tuple[str, bool], Any]:
            return {(name, s): pool.submit(ask, client, model, chat, s) for s in (False, True)}

        asked = both("reasoning", REASON) | both("call", CALL)
        message = asked["call", False].result().message
        if calls := message.tool_calls:
            result = {"role": "tool", "tool_call_id": calls[0].id, "content": "Sunny, 23 °C"}
            asked |= both("result", CALL | {"messages": [*CALL["messages"], message, result]})
        return {key: future.result() for key, future in asked.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    peer = HERE.parents[1] / ".venv-peers/transformers/bin/python"
    parser.add_argument("--peer", type=Path, default=peer, help="a Python with PyTorch")
    args = parser.parse_args()
    if not args.peer.exists():
        parser.error(f"{args.peer} is missing: run scripts/benchmarks/setup_peers, or give --peer")
    checks = []

    def report(passed: bool, text: str) -> None:
        checks.append(passed)
        print("ok    " if passed else "FAILED", text, flush=True)

    replies = converse(args.model)
    for (name, stream), reply in replies.items():
        reasoning = getattr(reply.message, "reasoning", None)
        shown = f"reasoning {reasoning!r:.90}, content {reply.message.content!r:.90}"
        how = "streamed" if stream else "whole"
        report(passes(name, reply), f"{name}, {how}: {shown}, calls {calls_of(reply)}")

    whole = {name: reply for (name, stream), reply in replies.items() if not stream}
    chats = {"reasoning": REASON, "call": CALL}  # transformers would leave the earlier call out
    cases = [
        {"chat": chats.get(n), "prompt": r.prompt, "tokens": r.tokens} for n, r in whole.items()
    ]
    command = [args.peer, HERE / "check_chat_peer.py", args.model]
    scored = json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True))
    for (name, reply), theirs in zip(whole.items(), scored):
        if name in chats:
            report(theirs["prompt"] == reply.prompt, f"{name}: the prompt is transformers'")
        errors = np.abs(np.subtract(reply.logprobs, theirs["logprobs"]))
        behind = np.subtract(theirs["best"], theirs["logprobs"])
        report(
            errors.mean() < MEAN_ERROR and behind.max() < TIE,
            f"{name}: {(behind == 0).sum()} of {len(behind)} tokens are transformers' choice, and "
            f"none is over {behind.max():.3f} behind it; logprobs differ by {errors.mean():.4f} "
            f"on average, and {errors.max():.3f} at most",
        )
    sys.exit(0 if all(checks) else 1)


if __name__ == "__main__":
    main()
