"""The perplexity of text files of any length, from `prompt_logprobs`, in bounded memory.

    scripts/run python scripts/examples/score.py README.md docs/*.md

A file is read in pieces and cut into windows that overlap by half, so each token but the first
is scored once, with at least half a window before it. Each file prints a line of JSON.
"""

import argparse
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxbatch import LLM, RequestHandle, SamplingParams

SCORE = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
PIECE = 1 << 16  # characters
MOST_OPEN = 8  # windows


def read_tokens(path: Path, tokenizer: Any) -> Iterator[int]:
    """A piece ends before a space, where tokens end too."""
    if tokenizer.bos_token_id in tokenizer.encode(""):
        yield tokenizer.bos_token_id
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    with path.open(encoding="utf-8-sig") as file:
        rest = ""
        while text := rest + (more := file.read(PIECE)):
            end = (more and len(text[: max(text.rfind(" "), 0)].rstrip())) or len(text)
            yield from tokenizer.encode(text[:end], **options)
            rest = text[end:]


def windows(tokens: Iterable[int], size: int) -> Iterator[tuple[list[int], int]]:
    """Each with the index of its first token to score."""
    window, first = [], 1
    for token in tokens:
        window.append(token)
        if len(window) == size:
            yield window, first
            window, first = window[-(size // 2) :], size // 2
    if len(window) > first:
        yield window, first


def logprobs(llm: LLM, tokens: Iterable[int], size: int) -> Iterator[float]:
    def read(handle: RequestHandle, first: int) -> Iterator[float]:
        result = handle.result()
        for token, entry in zip(result.prompt_token_ids[first:], result.prompt_logprobs[first:]):
            yield entry[token].logprob

    submitted = deque()
    for window, first in windows(tokens, size):
        submitted.append((llm.submit({"prompt_token_ids": window}, SCORE), first))
        if len(submitted) == MOST_OPEN:
            yield from read(*submitted.popleft())
    while submitted:
        yield from read(*submitted.popleft())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--window", type=int, default=2048)
    args = parser.parse_args()

    with LLM(args.model, max_model_len=args.window + 1, max_num_seqs=MOST_OPEN) as llm:
        for path in args.files:
            count, total = 0, 0.0
            for logprob in logprobs(llm, read_tokens(path, llm.get_tokenizer()), args.window):
                count, total = count + 1, total + logprob
            perplexity = math.exp(-total / count) if count else None
            print(json.dumps({"file": str(path), "tokens": count, "perplexity": perplexity}))


if __name__ == "__main__":
    main()
