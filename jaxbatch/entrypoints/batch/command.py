"""`jaxbatch batch`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxbatch.config import EngineConfig
from jaxbatch.entrypoints.batch.columns import Columns
from jaxbatch.entrypoints.batch.identity import identify_job, identify_model
from jaxbatch.entrypoints.batch.input import Input
from jaxbatch.entrypoints.batch.job import PLAIN_MAX_TOKENS, Calls, Job
from jaxbatch.entrypoints.batch.output import OutputError, open_output
from jaxbatch.entrypoints.flags import ConfigFile, engine_options, given, with_flags
from jaxbatch.entrypoints.openai import parsers
from jaxbatch.entrypoints.openai.translation import Translator
from jaxbatch.entrypoints.processes import follow, on_process_0
from jaxbatch.errors import EngineError
from jaxbatch.llm import LLM
from jaxbatch.sampling_params import SamplingParams

_RESUME = "run the same command again to resume"
_SAMPLING_FLAGS = {"temperature", "top_k", "top_p"}


@with_flags(EngineConfig)
@with_flags(SamplingParams, skip=SamplingParams.model_fields.keys() - _SAMPLING_FLAGS)
def batch(
    input_file: Annotated[
        Path, typer.Option("--input", "-i", help="Rows, as JSON, CSV or Parquet.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output", "-o", help="A new file, or this job's own to resume.")
    ],
    config: ConfigFile = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="Most tokens in a sample. Default: 256 in plain rows.")
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="The column with the text or the messages.")
    ] = None,
    id_column: Annotated[str | None, typer.Option(help="Default: custom_id.")] = None,
    keep_columns: Annotated[
        list[str] | None,
        typer.Option(help="Columns to carry to the output, with commas between them, or all."),
    ] = None,
    tool_call_parser: parsers.ToolCallParser = None,
    reasoning_parser: parsers.ReasoningParser = None,
    **flags: Any,
) -> None:
    """Answer a file of requests. Run it again to resume.

    The sampling flags apply to rows that do not set the field.
    """
    defaults = given(SamplingParams, flags | {"seed": None, "max_tokens": max_tokens})
    SamplingParams(**defaults)
    named = {
        "tool_call_parser": parsers.tool_call_parser_name(tool_call_parser or "auto"),
        "reasoning_parser": parsers.reasoning_parser_name(reasoning_parser or "auto"),
    }
    chosen: dict[str, Any] = {name: value for name, value in named.items() if value != "auto"}
    kept = {name.strip() for names in keep_columns or () for name in names.split(",")} - {""}
    columns = Columns(prompt_column, id_column, tuple(sorted(kept)))
    options = engine_options(config, flags)
    checked = EngineConfig(**options)
    with ExitStack() as stack:
        with on_process_0(checked) as leads:
            if leads:
                source = Input(input_file, columns)
                if not (os.path.exists(output_file) and os.path.getsize(output_file)):
                    source.check_columns()  # a job that has begun can always be resumed
                identity = identify_job(source.digest, checked, defaults | chosen | columns.chosen)
                output = stack.enter_context(open_output(output_file, source, identity))
        llm = stack.enter_context(LLM(**options))
        if not leads:
            with _caught_signals():  # process 0 gets them too, and stops the job
                return follow(llm)
        most = llm._engine.sampling_defaults.get("max_tokens", PLAIN_MAX_TOKENS)
        calls = Calls(Translator(llm, checked.model, **chosen), checked.seed, defaults, most)
        try:
            output.begin(identify_model(llm, checked))
            with _caught_signals() as signals:
                Job(llm, calls, source, output).run(lambda: signals)
        except (OutputError, EngineError) as error:
            raise EngineError(f"{error}; {_RESUME}") from error
    if output.num_rows < output.total:
        print(f"stopped by {signals[0].name}; {_RESUME}", file=sys.stderr)
        raise typer.Exit(128 + signals[0])


@contextmanager
def _caught_signals() -> Iterator[list[signal.Signals]]:
    """The first is only noted, so that the job stops between rows. A second ends the process."""
    caught: list[signal.Signals] = []

    def note(number: int, frame: object) -> None:
        caught.append(signal.Signals(number))
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
