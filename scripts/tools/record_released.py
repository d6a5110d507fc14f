"""Records the public interface of whichever jaxbatch is importable, for `tests/test_released.py`.

    PYTHONPATH=RELEASE scripts/run python scripts/tools/record_released.py > released.json

RELEASE is a checkout. Each part of the record maps a name to what must stay true of it. Nothing
here may use the package's internals, since it must run on every release.
"""

import contextlib
import http.client
import inspect
import io
import json
import re
import runpy
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import typer
import yaml
from flax import nnx
from prometheus_client.parser import text_string_to_metric_families

import jaxbatch
from jaxbatch.config import EngineConfig, SpeculativeConfig

sys.path.append(str(Path(__file__).resolve().parents[2]))  # after RELEASE

from tests.support import tiny_glm, tiny_models

# What the manual promises of a family and its layers, beside their constructors and weights.
MODULE_MEMBERS = {"__call__", "architecture", "config_class", "layer", "model_type"}
MODELS = ["llama", "llama3", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "glm", "fp8"]
SMALL = ["--max-num-seqs=2", "--max-num-batched-tokens=2", "--num-pages=4", "--max-model-len=64"]
PARSER_FLAGS = [
    *(f"--tool-call-parser={name}" for name in ("auto", "glm", "hermes", "none")),
    *(f"--reasoning-parser={name}" for name in ("auto", "think", "none")),
]
SERVE = ["serve", "--port=0", "--no-warmup", *SMALL, "--model"]
REQUESTS = {
    "POST /v1/completions": {"prompt": "Hi", "max_tokens": 1, "temperature": 0},
    "POST /v1/chat/completions": {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 1,
        "temperature": 0,
    },
    "GET /v1/models": None,
    "GET /health": None,
}


def write_model(folder, name):
    """With a tokenizer and a chat template."""
    if name == "glm":
        tiny_glm.write_model(folder)
    elif name == "fp8":
        folder, _ = tiny_models.write_fp8(write_model(folder, "mixtral"), folder, (16, 24))
    else:
        tiny_models.write_model(folder, name)
    (folder / "chat_template.jinja").write_text(tiny_models.TEMPLATE)
    return tiny_models.write_tokenizer(folder)


def command(*arguments):
    """Runs `jaxbatch` in this process."""
    with patch.object(sys, "argv", ["jaxbatch", *map(str, arguments)]):
        try:
            runpy.run_module("jaxbatch", run_name="__main__")
        except SystemExit as exit:
            assert not exit.code, f"jaxbatch {arguments} ended with {exit.code}"


def parameters(function):
    """Each as Python spells it, and "keyword " before one that cannot be given by position."""
    return [
        "keyword " * (p.kind == p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def public_members(cls):
    """Without what it inherits from other packages."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("jaxbatch")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    special = {"__call__", "__enter__", "__exit__", "__iter__", "__aiter__", "__await__"}
    if issubclass(cls, nnx.Module):
        return sorted(names & MODULE_MEMBERS)
    names.discard("model_config")  # pydantic's
    return sorted(name for name in names if not name.startswith("_") or name in special)


def names():
    """What `jaxbatch` exports and its members, each with its parameters if a user calls it."""
    found = {}
    for name in jaxbatch.__all__:
        value = getattr(jaxbatch, name)
        if not inspect.isclass(value):
            found[name] = parameters(value)
        elif issubclass(value, Exception):
            found[name] = next(b.__name__ for b in value.__mro__ if b.__module__ == "builtins")
        else:
            # The engine makes handles, and `options` has the keywords of the option objects.
            made = name != "RequestHandle" and not hasattr(value, "model_fields")
            found[name] = parameters(value.__init__) if made else "class"
            for key in public_members(value):
                member = getattr(value, key, None)
                found[f"{name}.{key}"] = parameters(member) if callable(member) else "attribute"
    return found


def options():
    """The keywords of the engine, of `speculative_config` and of requests, and their defaults."""
    classes = EngineConfig, SpeculativeConfig, jaxbatch.SamplingParams, jaxbatch.BeamSearchParams
    return {
        f"{cls.__name__}.{name}": (
            "required" if field.is_required() else field.get_default(call_default_factory=True)
        )
        for cls in classes
        for name, field in cls.model_fields.items()
    }


def flags():
    """Each spelling of each command's flags: whether it takes a value, and its default."""
    with patch.object(typer.Typer, "__call__", autospec=True) as call:
        command()
    found = {}
    for name, own in typer.main.get_command(call.call_args.args[0]).commands.items():
        for flag in own.params:
            text = "switch" if getattr(flag, "is_flag", False) else "value"
            text += " required" * flag.required
            # A flag that is None unless it is given has its default in the help.
            told = re.search(r"[Dd]efault: (auto\b|\S+(?=\]))", flag.help or "")
            if (default := told and told[1] if flag.default is None else flag.default) is not None:
                text += f" ={default}"
            for spelling in flag.opts + flag.secondary_opts:
                found[f"{name} {spelling}"] = text
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            command(name, "--help")
        for spelling, choices in re.findall(r"(--[\w-]+) [<\[](\w+(?:\|\w+)+)", shown.getvalue()):
            if not spelling.endswith("-parser"):  # `row_id` really runs those
                found |= {f"{name} {spelling}={word}": "choice" for word in choices.split("|")}
    return found


def counters(folder):
    with jaxbatch.LLM(folder, num_pages=4, max_model_len=64) as llm:
        return {name: type(value).__name__ for name, value in llm.stats().items()}


def weights(folder):
    """What a trainer checkpoints. Layers whose weight has one shape and type share an entry."""
    layers, found = defaultdict(list), {}
    for path, weight in nnx.to_flat_state(nnx.state(jaxbatch.load_model(folder))):
        name, kind = ".".join(map(str, path)), f"{weight.dtype}{list(weight.shape)}"
        if path[0] == "layers":
            layers[name.split(".", 2)[2], kind].append(str(path[1]))
        else:
            found[name] = kind
    return found | {f"layers.{','.join(at)}.{name}": kind for (name, kind), at in layers.items()}


def row_id(folder, *flags):
    """It holds the digests of the model and the flags, by which a job knows its own output."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        source, output = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
        source.write_text('{"prompt": "refused, so nothing is compiled", "max_tokens": -1}\n')
        command("batch", "--model", folder, "-i", source, "-o", output, *SMALL, *flags)
        return json.loads(output.read_text())["id"]


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: type(value).__name__}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}.{key}").items()}


def server(announcement):
    """The fields of each route's answer, and the metrics with their labels."""
    port = int(re.search(r"listening on http://127.0.0.1:(\d+)", announcement)[1])

    def fetch(route, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 180)) as connection:
            connection.request(*route.split(), body and json.dumps(body))
            response = connection.getresponse()
            assert response.status == 200, (route, response.read())
            return response.read().decode()

    found = {}
    for route, body in REQUESTS.items():
        found |= leaves(json.loads(fetch(route, body)), f"{route} ")
    for family in text_string_to_metric_families(fetch("GET /metrics")):
        for sample in family.samples:
            found[f"GET /metrics {sample.name}"] = " ".join([family.type, *sorted(sample.labels)])
    return found


def main():
    configs = sorted(Path(jaxbatch.__file__).parents[1].glob("configs/*.yaml"))
    record = {"names": names(), "options": options(), "flags": flags()}
    record["configs"] = {path.name: yaml.safe_load(path.read_text()) for path in configs}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: write_model(Path(scratch, name), name) for name in MODELS}
        record["counters"] = counters(folders["llama"])
        record["weights"] = {name: weights(folder) for name, folder in folders.items()}
        record["row_ids"] = {name: row_id(folder) for name, folder in folders.items()}
        record["row_ids"] |= {flag: row_id(folders["llama"], flag) for flag in PARSER_FLAGS}
        serve = [sys.executable, "-P", "-m", "jaxbatch", *SERVE, folders["llama"]]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as process:
            try:
                record["server"] = server(next(x for x in process.stdout if "listening" in x))
            finally:
                process.kill()
    print(json.dumps(record, separators=(",", ":")))


if __name__ == "__main__":
    main()
