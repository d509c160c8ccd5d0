"""Reading the text of Triton's IR, before it is laid out for a GPU."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_VALUE = r"%[\w$.-]+(?:#\d+)?"
_LINE = re.compile(rf'(?:({_VALUE}(?::\d+)?(?:, {_VALUE})*) = )?"?([\w.]+)"?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(\w+)>*\)?$")


class Type(NamedTuple):
    shape: tuple
    element: str  # of a pointer, what it points to
    is_pointer: bool


@dataclass
class Region:
    arguments: list = field(default_factory=list)
    ops: list = field(default_factory=list)


@dataclass
class Op:
    name: str
    results: list
    operands: list
    text: str  # all that follows the name
    type: Type | None  # the last one in the line, which for most ops is the result's
    regions: list = field(default_factory=list)

    def attribute(self, name):
        return re.search(rf'\b{name} = "?([\w-]+)', self.text)[1]


class Parameter(NamedTuple):
    name: str
    type: Type
    divisor: int  # it was compiled for multiples of this


def type_at_end(text):
    if found := _TYPE.search(text):
        return Type(tuple(map(int, (found[1] or "").split("x")[:-1])), found[3], bool(found[2]))
    return None


def _results(text):
    name, _, count = (text or "").partition(":")
    return [f"{name}#{number}" for number in range(int(count))] if count else re.findall(_VALUE, name)


def parse(text):
    """The parameters and the body of the kernel. Triton has inlined all that it calls."""
    lines = iter(line.strip() for line in text.splitlines())
    header = next(line for line in lines if line.startswith("tt.func public"))
    found = re.findall(rf"({_VALUE}): (!tt\.ptr<\w+>|\w+)(?: {{[^}}]*?divisibility = (\d+))?", header)
    parameters = [Parameter(name, type_at_end(kind), int(divisor or 1)) for name, kind, divisor in found]
    return parameters, _region(lines)[0]


def _region(lines):
    """Reads up to the closing brace, and also returns that line."""
    region = Region()
    for line in lines:
        if line.startswith("}"):
            return region, line
        if line.startswith("^bb"):
            region.arguments = re.findall(_VALUE, line)
            continue
        results, name, rest = _LINE.fullmatch(line).groups()
        op = Op(name, _results(results), re.findall(_VALUE, re.sub(r'"[^"]*"', "", rest)), rest, type_at_end(rest))
        while line.endswith("{"):
            inner, line = _region(lines)
            op.regions.append(inner)
        region.ops.append(op)
    raise ValueError("the IR ends inside a region")
