"""The `estimate` command, and its report as text."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxbatch.config import EngineConfig
from jaxbatch.entrypoints.flags import ConfigFile, engine_options, given, with_flags
from jaxbatch.errors import InputError
from jaxbatch.sampling_params import SamplingParams

CardName = Literal["a100", "l40s", "h100", "h200", "b200"]


@with_flags(EngineConfig)
@with_flags(SamplingParams, skip={"seed"})
def estimate(
    config: ConfigFile = None,
    card: Annotated[CardName, typer.Option(help="The mesh's size says how many.")] = "h100",
    batch: Annotated[int, typer.Option(min=1, help="Sequences running at once.")] = 32,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each sequence.")] = 1024,
    prefill: Annotated[
        bool, typer.Option("--prefill", help="A step that computes prompts, not a decode step.")
    ] = False,
    dump: Annotated[
        Path | None, typer.Option(help="A folder for each program's optimised HLO, as NAME.hlo.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    **flags: Any,
) -> None:
    """Compile one step for a card, and say what it costs and whether the model fits.

    It needs config.json and a CUDA extra, but no card and no weights.
    """
    params = SamplingParams(**given(SamplingParams, flags | {"seed": None}))
    checked = EngineConfig(**engine_options(config, flags))
    try:
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--dump must name a folder that can be written: {error}") from None
    os.environ["JAX_PLATFORMS"] = "cpu"  # a card that is present stays free
    from jaxbatch.estimate import report
    from jaxbatch.estimate.workload import Workload

    found = report.estimate(checked, params, card, Workload(batch, context, prefill), dump)
    print(json.dumps(found) if as_json else "\n".join(as_lines(found)))


def as_lines(report: dict[str, Any]) -> Iterator[str]:
    total, floor = report["total"], report["floor"]
    kind = "prefill" if report["prefill"] else "decode"
    yield (
        f"{report['model']} in {report['dtype']}, compiled for {report['num_cards']} x "
        f"{report['card']} with JAX {report['jax']}; attention: {report['attention']}"
    )
    yield (
        f"One {kind} step on each card: {report['step_tokens']:,} tokens of "
        f"{report['step_sequences']:,} sequences, at a context of {report['context']:,}"
    )
    yield f"\n{'':16}{'Compiled':>14}{'Floor':>14}"
    for key, label, unit in [
        ("kernels", "Kernels", ""),
        ("cuda_graphs", "CUDA graphs", ""),
        ("loops", "Loops", ""),
        ("bytes_read", "Read", "B"),
        ("bytes_written", "Written", "B"),
        ("flops", "Arithmetic", "FLOP"),
        ("seconds", "Time, estimated", "s"),
    ]:
        yield f"{label:16}{_amount(total[key], unit):>14}{_amount(floor[key], unit):>14}"
    yield (
        f"\nEstimated, not measured: {report['estimated_tokens_per_second']:,.0f} tokens a second, "
        "if the host keeps up."
    )
    if report["has_uncounted_loops"]:
        yield "Some loops run as long as the data says, and count as one pass: it will be slower."
    yield from (f"A kernel's operand may be misaligned: {x}" for x in report["unaligned_operands"])
    yield from _programs(report)
    yield from _memory(report)


def _programs(report: dict[str, Any]) -> Iterator[str]:
    labels = "Kernels", "Graphs", "Outside them", "Collectives"
    yield f"\n{'Program':16}" + "".join(f"{label:>14}" for label in (*labels, "Estimated"))
    for name, row in report["programs"].items():
        counts = (row[key] for key in ("kernels", "cuda_graphs", "outside_graphs", "collectives"))
        yield f"{name:16}{''.join(f'{n:14,}' for n in counts)}{_amount(row['seconds'], 's'):>14}"
    if layer := report["layer"]:
        written = _amount(layer["bytes_written"] - layer["kv_bytes_written"], "B")
        collectives = "".join(f", {n:g} {name}" for name, n in layer["collectives"].items())
        yield f"A layer: {layer['kernels']:g} kernels{collectives}, {written} written beside KV"


def _memory(report: dict[str, Any]) -> Iterator[str]:
    memory = report["memory"]
    if not memory["fits"]:
        yield f"\nDoes not fit: {memory['refusal']}"
        return
    weights, working, free = (
        f"{memory[f'{name}_bytes'] / 2**30:.1f} GiB" for name in ("weight", "working", "free")
    )
    yield (
        f"\nFits: {weights} of weights and {working} to work in, of {free} on each card. "
        f"A replica's pool has room for {memory['kv_tokens']:,} tokens of KV."
    )
    if not memory["batch_fits"]:
        yield "The pool is too small for this batch at this context, so some sequences would wait."


def _amount(value: float, unit: str) -> str:
    if unit == "s":
        return f"{value * 1e3:,.2f} ms"
    if not unit:
        return f"{value:,.0f}"
    prefix, size = ("T", 1e12) if value >= 1e12 else ("G", 1e9) if value >= 1e9 else ("M", 1e6)
    return f"{value / size:,.2f} {prefix}{unit}"
