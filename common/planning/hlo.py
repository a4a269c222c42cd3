"""Reads the text of a compiled program."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?:, (.*))?$")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|\w+_computations?)=(\{.*?\}|\S+)")
_NAME = re.compile(r"%([^\s,)}]+)")


class Buffer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8  # only `pred` has no width in its name


class Instruction(NamedTuple):
    opcode: str
    results: list[Buffer]
    operands: list["Instruction"]
    users: list["Instruction"]
    called: list[list["Instruction"]]  # the computations that it runs, but for a loop's condition
    attributes: str

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.results)

    def integers(self, pattern: str) -> list[int]:
        """Those in the brackets or braces that follow `pattern` among the attributes."""
        found = re.search(pattern + r'"?[=:] ?[{[](.*?)[]}]', self.attributes)
        return list(map(int, re.findall(r"\d+", found[1]))) if found else []


def entry_computation(text: str) -> list[Instruction]:
    """XLA prints everything before its first use, and the entry last."""
    computations: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    named: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(", line):
            current = computations[header[1]] = []
        elif line.startswith(" ") and (parts := _INSTRUCTION.search(line)):
            types, attributes = re.findall(r"(\w+)\[([\d,]*)\]", parts["type"]), parts[5] or ""
            results = [Buffer(dtype, tuple(map(int, re.findall(r"\d+", sides)))) for dtype, sides in types]
            operands = [named[name] for name in _NAME.findall(parts["operands"])]
            called = _NAME.findall(" ".join(_CALLED.findall(attributes.partition("metadata=")[0])))
            new = Instruction(parts["opcode"], results, operands, [], [computations[x] for x in called], attributes)
            for operand in {id(operand): operand for operand in operands}.values():
                operand.users.append(new)
            named[parts["name"]] = new
            current.append(new)
    return current
