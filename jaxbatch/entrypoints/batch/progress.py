"""What a job tells its user: a bar or lines of a log while it runs, and a summary."""

import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

from jaxbatch.entrypoints.batch.output import Output
from jaxbatch.llm import LLM
from jaxbatch.outputs import RequestOutput

_TERMINAL_SECONDS, _LOG_SECONDS = 0.25, 30


class Progress:
    def __init__(self, llm: LLM, output: Output) -> None:
        self._llm, self._output, self._earlier = llm, output, output.num_rows
        self._tokens_before = llm.stats()["generated_tokens"]
        self._prompt_tokens = self._output_tokens = self._cut = 0
        self._start = self._shown = time.perf_counter()
        self._bar = tqdm(total=output.total, initial=self._earlier, unit="row", disable=None)
        if self._bar.disable:
            print(self._meter(), file=sys.stderr)

    def count(self, results: Sequence[RequestOutput]) -> None:
        """Those of one row."""
        samples = [sample for result in results for sample in result.outputs]
        self._prompt_tokens += sum(len(result.prompt_token_ids) for result in results)
        self._output_tokens += sum(len(sample.token_ids) for sample in samples)
        self._cut += any(sample.finish_reason == "length" for sample in samples)

    def show(self) -> None:
        now, logged = time.perf_counter(), self._bar.disable
        if now - self._shown < (_LOG_SECONDS if logged else _TERMINAL_SECONDS):
            return
        self._shown = now
        if logged:
            return print(self._meter(), file=sys.stderr)
        self._bar.n = self._output.num_rows
        self._bar.set_postfix_str(self._postfix())

    def close(self) -> None:
        output, seconds = self._output, time.perf_counter() - self._start
        self._bar.n = output.num_rows
        self._bar.close()
        print(
            f"{output.num_rows} of {output.total} rows are in {output.path}: "
            f"{output.num_rows - output.num_errors} with a result, "
            f"{output.num_errors} with an error\n"
            f"this run: {output.num_rows - self._earlier} rows ({self._cut} ended by length), "
            f"{self._prompt_tokens} prompt tokens, {self._output_tokens} output tokens, "
            f"{seconds:.1f} s, {self._output_tokens / seconds:.1f} tokens/s",
            file=sys.stderr,
        )
        if output.first_error:
            print(f"the first error: {output.first_error}", file=sys.stderr)

    def _meter(self) -> str:
        counts = self._output.num_rows, self._output.total, time.perf_counter() - self._start
        return tqdm.format_meter(
            *counts, ascii=True, unit="row", postfix=self._postfix(), initial=self._earlier
        )

    def _postfix(self) -> str:
        tokens = self._llm.stats()["generated_tokens"] - self._tokens_before
        rate = tokens / (time.perf_counter() - self._start)
        return f"{rate:.1f} tokens/s, {self._output.num_errors} errors"
