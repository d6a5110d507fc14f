"""The `jaxbatch` command."""

import json
import logging
import os
import sys
import warnings
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxbatch.config import EngineConfig
from jaxbatch.distributed.watchdog import Hang
from jaxbatch.entrypoints import bench as workloads
from jaxbatch.entrypoints.batch.command import batch
from jaxbatch.entrypoints.estimate import estimate
from jaxbatch.entrypoints.flags import ConfigFile, engine_options, given, with_flags
from jaxbatch.entrypoints.server.command import serve
from jaxbatch.entrypoints.vllm_flags import Command
from jaxbatch.errors import EngineError, InputError
from jaxbatch.llm import LLM
from jaxbatch.sampling_params import SamplingParams

app = typer.Typer(
    help="An LLM inference engine in JAX.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
)
_CONVERT_OPTIONS = {
    "download_dir",
    "dtype",
    "hf_overrides",
    "hf_token",
    "load_format",
    "model",
    "quantization",
    "revision",
    "seed",
    "skip_tokenizer_init",
    "tokenizer",
    "tokenizer_revision",
}


@app.command(cls=Command)
@with_flags(EngineConfig, skip={"skip_tokenizer_init"})
@with_flags(SamplingParams, skip={"seed", "max_tokens"})
def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Default: the lines of standard input.")
    ] = None,
    config: ConfigFile = None,
    chat: Annotated[
        bool | None,
        typer.Option(help="Put prompts in the chat template. Default: if the model has one."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each whole result as a line of JSON.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in a sample.")] = 256,
    **flags: Any,
) -> None:
    """Answer prompts."""
    # --seed is the engine's, so that equal prompts still get different samples.
    chosen = given(SamplingParams, flags | {"seed": None, "max_tokens": max_tokens})
    SamplingParams(**chosen)
    options = engine_options(config, flags)
    prompts = prompts or _read_prompts()
    with LLM(**options) as llm:
        params = SamplingParams(**llm._engine.sampling_defaults | chosen)
        progress = sys.stderr.isatty()
        if llm.get_tokenizer().chat_template if chat is None else chat:
            conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
            results = llm.chat(conversations, params, use_tqdm=progress)
        else:
            results = llm.generate(prompts, params, use_tqdm=progress)
    for prompt, result in zip(prompts, results):
        if as_json:
            print(json.dumps(asdict(result)))
            continue
        for output in result.outputs:
            print(f"> {prompt}\n{output.text}\n" if prompts[1:] or params.n > 1 else output.text)


app.command(cls=Command)(batch)
app.command("run-batch", cls=Command, hidden=True)(batch)  # as vLLM calls it
app.command(cls=Command)(serve)
app.command(cls=Command)(estimate)


@app.command(cls=Command)
@with_flags(EngineConfig)
def bench(
    config: ConfigFile = None,
    workload: workloads.WorkloadName = "mixed",
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs; the median counts.")] = 3,
    **flags: Any,
) -> None:
    """Measure output tokens a second, after warm-up. Prints one line of JSON."""
    with LLM(**workloads.ENGINE_OPTIONS | engine_options(config, flags)) as llm:
        report = workloads.measure(llm, workload, repeats)
    print(json.dumps(report))


@app.command(cls=Command)
@with_flags(EngineConfig)
def convert(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Write a model as a self-contained Orbax checkpoint, which loads into any mesh.

    Only the flags that find the model and its tokenizer have an effect, and --hf-overrides,
    --dtype (auto keeps each tensor's type), --load-format, --seed and --skip-tokenizer-init.
    """
    ignored = EngineConfig.model_fields.keys() - _CONVERT_OPTIONS
    options = {k: v for k, v in engine_options(config, flags).items() if k not in ignored}
    checked = EngineConfig(**options)
    os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would claim the accelerators
    from jaxbatch.engine.input.tokenizer import Tokenizer
    from jaxbatch.loader.convert import convert_model

    convert_model(checked, output, check_tokenizer=lambda folder: Tokenizer(folder, max_tokens=1))


@app.command(cls=Command)
@with_flags(EngineConfig)
def worker(
    listen: Annotated[str, typer.Option(help="HOST:PORT. Beyond loopback it needs a secret.")],
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Run layers or prefills for an engine on another host, until it is stopped.

    The engine gives the role and the sizes. The mesh, devices and memory are this worker's own.
    """
    checked = EngineConfig(**engine_options(config, flags))
    from jaxbatch.distributed.workers.worker import Worker
    from jaxbatch.engine.prefill_server import serve_prefills

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("jaxbatch").setLevel(logging.INFO)
    with closing(Worker(checked, listen, checked.secret, serve_prefills)) as own:
        print(f"listening on {listen.rpartition(':')[0]}:{own.port}", flush=True)
        try:
            own.serve()
        except EngineError as error:
            if not isinstance(own.broken, Hang):
                raise
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # JAX's own exit would wait for the device


def _read_prompts() -> list[str]:
    try:
        text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8: {error}") from None
    if prompts := [line.removesuffix("\r") for line in text.split("\n") if line.strip()]:
        return prompts
    raise InputError("there is no prompt: give some as arguments, or as lines of standard input")


def main() -> None:
    warnings.formatwarning = lambda message, *where, **more: f"warning: {message}\n"
    try:
        app()
    except (InputError, EngineError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
