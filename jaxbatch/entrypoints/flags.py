"""Command-line flags made from the fields of the option objects, so that neither can lag."""

import inspect
import json
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import SecretStr

from jaxbatch.config import EngineConfig, read_config_file
from jaxbatch.errors import InputError
from jaxbatch.validation import Options

Command = Callable[..., None]
ConfigFile = Annotated[
    Path | None, typer.Option(help="A YAML file of engine options. Flags override it.")
]
# The options read these themselves, since they take other spellings too, such as half and 32k.
_AS_TEXT = {
    "attention_backend",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "load_format",
    "max_model_len",
    "max_num_batched_tokens",
}


def with_flags(options: type[Options], skip: Collection[str] = ()) -> Any:
    """Give a command that takes `**flags` one flag for each field. A flag not given is None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        for name, field in options.model_fields.items():
            if name in skip:
                continue
            kind, text = _flag_type(field.annotation), field.description or ""
            if kind is dict:
                kind, text = str, f"{text} As JSON."
            metavar = None
            if name in _AS_TEXT:
                kind, metavar = str, f"<{'|'.join(get_args(kind)) or 'int'}>"
            if isinstance(field.default, str | int | float):
                text += f"  [default: {field.default}]"
            option = typer.Option(help=text, metavar=metavar)
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            flag = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters.append(flag.replace(annotation=annotation))
            command.__annotations__[name] = annotation
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def given(options: type[Options], flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave for the fields of `options`."""
    values = {}
    for name, field in options.model_fields.items():
        if (value := flags.get(name)) is None:
            continue
        try:
            values[name] = json.loads(value) if _flag_type(field.annotation) is dict else value
        except ValueError as error:
            raise InputError(f"--{name.replace('_', '-')} must be JSON: {error}") from None
    return values


def engine_options(config: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    return require_model((read_config_file(config) if config else {}) | given(EngineConfig, flags))


def require_model(options: dict[str, Any]) -> dict[str, Any]:
    if "model" not in options:
        raise InputError("no model is named: give --model, or --config with a file that has one")
    return options


def _flag_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _flag_type(arguments[0])
    if annotation is SecretStr:
        return str
    if isinstance(annotation, type) and issubclass(annotation, Options):
        return dict
    if origin is list:
        return list[str] if _flag_type(arguments[0]) is str else list[int]
    return annotation if origin in (None, Literal) else origin
