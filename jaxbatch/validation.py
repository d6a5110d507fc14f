"""The base of the typed option objects, which reports every mistake as one `InputError`."""

import difflib
import numbers
import reprlib
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from jaxbatch.errors import InputError

_MOST_PROBLEMS = 3  # in one message


def _plain_number(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    if isinstance(value, bool):
        raise ValueError("a number is needed, not a boolean")
    return int(value) if isinstance(value, numbers.Integral) else value  # NumPy's integers too


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ONE_OR_MORE = BeforeValidator(_as_list)  # for a list of texts, which may be given as one text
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
        try:
            super().__init__(**self._respelt(values))
        except ValidationError as error:
            raise _input_error(type(self), error) from None

    @classmethod
    def _respelt(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The keywords of a call, in the names of the fields."""
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise _input_error(type(self), error) from None


def _input_error(options: type[Options], error: ValidationError) -> InputError:
    known, problems = list(options.model_fields), error.errors()[:_MOST_PROBLEMS]
    return InputError("; ".join(_describe(problem, known) for problem in problems))


def remedy_for_unknown(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:80], list(known), n=1, cutoff=0.75)
    return f"did you mean {close[0]!r}?" if close else "leave it out"


def _describe(problem: Any, known: list[str]) -> str:
    name = ".".join(map(str, problem["loc"]))[:200]
    if problem["type"] in ("extra_forbidden", "no_such_attribute"):
        return f"unknown option {name!r}: {remedy_for_unknown(name, known)}"
    if problem["type"] == "missing":
        return f"{name} is required"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"{name}={reprlib.repr(problem['input'])}: {reason}" if name else reason
