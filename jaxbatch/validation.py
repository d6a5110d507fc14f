"""The base of the typed option objects, which reports every mistake as one `InputError`."""

import difflib
import numbers
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from jaxbatch.errors import InputError


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not a boolean")
    return int(value) if isinstance(value, numbers.Integral) else value  # NumPy's integers too


Integer = Annotated[int, BeforeValidator(_plain_number)]
Real = Annotated[float, BeforeValidator(_plain_number)]


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        validate_assignment=True,
        use_attribute_docstrings=True,
    )

    def __init__(self, /, **values: Any) -> None:
        with _input_errors(type(self)):
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        with _input_errors(type(self)):
            super().__setattr__(name, value)


@contextmanager
def _input_errors(options: type[Options]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        known = list(options.model_fields)
        raise InputError("; ".join(_describe(e, known) for e in error.errors())) from None


def _describe(problem: Any, known: list[str]) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] in ("extra_forbidden", "no_such_attribute"):
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        remedy = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
        return f"unknown option {name!r}: {remedy}"
    if problem["type"] == "missing":
        return f"{name} is required"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"{name}={reprlib.repr(problem['input'])}: {reason}" if name else reason
