"""Keeps the engine full from the input, and writes each row as it finishes."""

import reprlib
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tqdm import tqdm

from jaxbatch.engine.output.handle import RequestHandle
from jaxbatch.entrypoints.batch.columns import ENVELOPE, is_wrapped
from jaxbatch.entrypoints.batch.identity import row_seed
from jaxbatch.entrypoints.batch.input import Entry, Input
from jaxbatch.entrypoints.batch.output import SYNC_SECONDS, Output
from jaxbatch.entrypoints.openai.call import Call
from jaxbatch.entrypoints.openai.translation import CHAT, COMPLETIONS, Translator
from jaxbatch.errors import EngineError, InputError, RequestFailed, warn
from jaxbatch.llm import LLM
from jaxbatch.outputs import RequestOutput

_TERMINAL_SECONDS, _LOG_SECONDS = 0.25, 30
PLAIN_MAX_TOKENS = 256
# Looking is cheaper than being woken for every token, and the waiting requests cover the delay.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.05
_LEAST_WINDOW = 64


class Progress:
    """What a job tells its user: a bar or lines of a log while it runs, and a summary."""

    def __init__(self, llm: LLM, output: Output) -> None:
        self._llm, self._output, self._earlier = llm, output, output.num_rows
        self._tokens_before = llm.stats()["generated_tokens"]
        self._prompt_tokens = self._output_tokens = self._cut = 0
        self._start = self._shown = time.perf_counter()
        self._bar = tqdm(total=output.total, initial=self._earlier, unit="row", disable=None)
        if self._bar.disable:
            print(self._meter(), file=sys.stderr)

    def count(self, results: Sequence[RequestOutput]) -> None:
        """Adds the results of one row to the totals."""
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


@dataclass(frozen=True)
class Calls:
    """Turns a row, plain or in OpenAI's envelope, into a call of OpenAI's API."""

    translator: Translator
    seed: int
    defaults: dict[str, Any]  # sampling fields, for rows that lack them
    plain_max_tokens: int = PLAIN_MAX_TOKENS

    def read(self, entry: Entry) -> Call:
        if entry.problem:
            raise InputError(entry.problem)
        fields, defaults = _without_nulls(entry.fields), self.defaults
        if not is_wrapped(fields):
            url, body = _endpoint(fields), fields
            defaults = {"max_tokens": self.plain_max_tokens} | defaults
        else:
            url, body = _unwrap(fields)
        seed = row_seed(self.seed, entry.custom_id)
        call = self.translator.read(url, defaults | body | {"stream": False}, seed)
        return replace(call, created=0)  # so that a row does not depend on when it ran


def _unwrap(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if extra := fields.keys() - ENVELOPE:
        raise InputError(
            f"the field {min(extra)!r:.80} is not supported beside method, url and body: "
            "move it into the body, leave it out, or name it in --keep-columns"
        )
    if str(method := fields.get("method", "POST")).upper() != "POST":
        raise InputError(f"method={reprlib.repr(method)}: should be 'POST'")
    if not isinstance(body := fields.get("body"), dict):
        raise InputError(f"body={reprlib.repr(body)}: should be a JSON object")
    body = _without_nulls(body)
    return fields.get("url") or _endpoint(body), body


def _endpoint(body: dict[str, Any]) -> str:
    if ("prompt" in body) == ("messages" in body):
        raise InputError(f"a row needs either 'prompt' or 'messages', and has {list(body)!r:.200}")
    return CHAT if "messages" in body else COMPLETIONS


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops nulls, since a table that is saved as rows has one for each empty cell."""
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(slots=True)
class OpenRow:
    entry: Entry
    call: Call
    handles: list[RequestHandle]
    running: list[RequestHandle]


class Job:
    def __init__(self, llm: LLM, calls: Calls, source: Input, output: Output) -> None:
        capacity = llm._engine.checker.capacity
        # A request for every row of the batch, and another that waits for it.
        self._window = max(2 * capacity.max_num_seqs * capacity.num_replicas, _LEAST_WINDOW)
        self._llm, self._calls, self._output = llm, calls, output
        self._entries = (entry for entry in source if entry not in output)
        self._open: list[OpenRow] = []

    def run(self, stopped: Callable[[], object] = lambda: False) -> None:
        """Until every row is written, or `stopped` says so. Open rows are left for the next run."""
        output, pause = self._output, _SHORTEST_PAUSE
        with closing(Progress(self._llm, output)) as progress, closing(self._entries):
            try:
                while output.num_rows < output.total and not stopped():
                    started = self._fill()
                    if self._collect(progress) or started:
                        pause = _SHORTEST_PAUSE
                    else:
                        time.sleep(pause)
                        pause = min(2 * pause, _LONGEST_PAUSE)
                    output.sync(every=SYNC_SECONDS)
                    progress.show()
            except (EngineError, InputError):
                self._collect(progress)
                raise
            finally:
                for row in self._open:
                    for handle in row.running:
                        handle.abort()
                output.sync()

    def _fill(self) -> bool:
        room, started = self._window - sum(len(row.running) for row in self._open), False
        for entry in islice(self._entries, max(room, 0)):
            started = True
            try:
                call = self._calls.read(entry)
            except Exception as error:  # even a defect must not stop every run at the same row
                self._output.add_error(entry, error)
                continue
            for warning in call.warnings:
                warn(warning)
            handles = call.submit()
            self._open.append(OpenRow(entry, call, handles, handles))
            if (room := room - len(handles)) <= 0:
                break
        return started

    def _collect(self, progress: Progress) -> bool:
        """If the engine has failed, raises once the rows that it finished are written."""
        for row in self._open:
            row.running = [handle for handle in row.running if not handle.done()]
        ended = [row for row in self._open if not row.running]
        self._open = [row for row in self._open if row.running]
        failure = None
        for row in ended:
            try:
                results = _results(row)
                body = row.call.response(results)
            except RequestFailed as error:
                self._output.add_error(row.entry, error)
            except EngineError as error:
                failure = error
            except Exception as error:  # such as a grammar that reaches its limits
                self._output.add_error(row.entry, error)
            else:
                self._output.add_result(row.entry, body)
                progress.count(results)
        if failure:
            raise failure
        return bool(ended)


def _results(row: OpenRow) -> list[RequestOutput]:
    results = [handle.result() for handle in row.handles]
    if any(sample.finish_reason == "abort" for result in results for sample in result.outputs):
        raise EngineError("the engine is closed")
    return results
