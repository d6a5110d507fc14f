"""Reads the text of an optimised HLO module: its computations, instructions and shapes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    dtype: str  # in HLO's spelling
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    opcode: str
    arrays: list[Array]  # of its result; several if that is a tuple
    operands: list["Instruction"]
    attributes: str

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def scope(self) -> str:
        """The path of `jax.named_scope`s in which it was traced, if XLA has kept that."""
        return self.find(r'op_name="([^"]*)"') or ""

    @property
    def target(self) -> str | None:
        return self.find(r'custom_call_target="([^"]*)"')

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match and match[1]

    def source(self) -> "Instruction":
        """The instruction that produced its bytes, looking through views."""
        is_view = self.opcode in ("bitcast", "get-tuple-element")
        return self.operands[0].source() if is_view else self


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        known: dict[str, Instruction] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                body = self.computations[header[2]] = []
                if header[1]:
                    self.entry = body  # in the order of their launches
            elif found := _INSTRUCTION.match(line):
                name, shapes, opcode, inside, attributes = found.groups("")
                arrays = [
                    Array(dtype, int(bits or 8), tuple(map(int, re.findall(r"\d+", sizes))))
                    for dtype, bits, sizes in _ARRAY.findall(shapes)
                ]
                operands = [known[operand] for operand in re.findall(r"%([\w.-]+)", inside)]
                known[name] = Instruction(name, opcode, arrays, operands, attributes)
                body.append(known[name])

    def called(self, instruction: Instruction, roles: str) -> Iterator[list[Instruction]]:
        """The computations that its attributes name under one of `roles`, such as "body|calls"."""
        for names in re.findall(rf"\b(?:{roles})=(%[\w.-]+|\{{[^}}]*\}})", instruction.attributes):
            yield from (self.computations[name] for name in re.findall(r"%([\w.-]+)", names))
