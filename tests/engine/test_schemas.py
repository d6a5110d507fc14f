"""Schemas as pydantic writes them, long lists of choices, and grammars."""

import enum
import json
import re
import warnings
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, TypeAdapter, WithJsonSchema

from jaxbatch import SamplingParams, StructuredOutputsParams
from tests.support.helpers import run


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    indoors: bool = True


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


# As pydantic 2.12 writes it, with a lookahead.
OLD_DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]}
Digit = Annotated[int, Field(ge=0, le=9)]


def texts(llm, structure, n=8, **options):
    """The bias makes a random model close its strings and numbers."""
    closing = llm.get_tokenizer().convert_tokens_to_ids(['"', "]", "</s>"])
    params = SamplingParams(structured_outputs=structure, n=n, seed=0, max_tokens=200, **options)
    params.logit_bias = dict.fromkeys(closing, 3)
    outputs = run(llm, [[3]], params)[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize(
    ("kind", "unenforced"),
    [
        (Annotated[Cat | Dog, Field(discriminator="kind")], None),
        (set[Digit], "uniqueItems"),
        (Path, "format 'path'"),
        (bytes, "format 'binary'"),
        (dict[Colour, Digit], None),
        (tuple[Digit, Colour], None),
        (Annotated[Decimal, WithJsonSchema(OLD_DECIMAL)], None),
        (UUID | date, None),
    ],
)
def test_pydantic_reads_what_its_schema_gives(spelt, kind, unenforced):
    adapter = TypeAdapter(kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        written = texts(spelt, {"json": adapter.json_schema()})
    assert len({repr(adapter.validate_json(text)) for text in written}) > 1
    named = [
        str(each.message).split(": ")[-1] for each in caught if "enforced" in str(each.message)
    ]
    assert named == ([unenforced] if unenforced else [])


def test_a_choice_of_thousands_works_as_an_enum_does(spelt):
    labels = [f"label {number}" for number in range(2100)]
    chosen, listed = texts(spelt, {"choice": labels}), texts(spelt, {"json": {"enum": labels}})
    assert set(chosen) | set(map(json.loads, listed)) <= set(labels)
    assert len(set(chosen)) > 1


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "SELECT " column\ncolumn ::= "a" | "b" [0-9]',
        'start: "SELECT " column\ncolumn: "a" | "b" /[0-9]/',
    ],
    ids=["GBNF", "Lark"],
)
def test_a_grammar_binds_the_text(spelt, grammar):
    written = texts(spelt, StructuredOutputsParams(grammar=grammar))
    assert all(re.fullmatch(r"SELECT (a|b\d)", text) for text in written)


def test_every_spelling_of_a_schema_is_the_same():
    schema = Dog.model_json_schema()
    spellings = [StructuredOutputsParams(json=form) for form in (Dog, schema, json.dumps(schema))]
    read = [SamplingParams(structured_outputs=each) for each in spellings]
    read.append(SamplingParams(guided_decoding=spellings[0]))
    assert [params.structured_outputs for params in read] == [{"json": schema}] * 4
