"""A script: a function stored as a straight list of typed instructions.

Scripts hold uncompiled pieces of a graph, and the glue, which calls the pieces and the ops between them. Values are
numbered, and each is assigned once. `to_python` prints the function that runs, and that the report shows.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Union

from magi_compiler.fingerprint.references import Reference, references_from_json


class Group(NamedTuple):
    """A container of operands. A dict's items are its keys and values, alternating."""

    kind: str  # "tuple", "list", "dict", "slice", or the global name of a named tuple's class
    items: Sequence["Operand"]


# The number of a value, the Python source of a constant or of one of the script's globals, or a container.
Operand = Union[int, str, Group]  # noqa: UP007 (it is evaluated, and names a forward reference)


class CallPiece(NamedTuple):
    """A call of a piece. It empties its argument list, so the inputs in `frees` can be freed while it runs."""

    results: Sequence[int]
    call: int  # its position among the glue's calls
    args: Sequence[Operand]
    frees: Sequence[int] = ()


class CallFunction(NamedTuple):
    result: int | None  # None if it is unused
    function: str  # a global name
    args: Sequence[Operand]
    kwargs: dict[str, Operand]


class CallMethod(NamedTuple):
    result: int | None
    method: str
    args: Sequence[Operand]  # the first is the object
    kwargs: dict[str, Operand]


class GetItem(NamedTuple):
    result: int | None
    args: Sequence[Operand]  # the container and the index


class Evaluate(NamedTuple):
    """An instruction that evaluates a Python expression of symbolic sizes."""

    result: int | None
    template: str  # Python source, with `{0}`, `{1}`, ... for the operands
    args: Sequence[Operand]


class Enter(NamedTuple):
    """Opens a `with` block, which lasts until its `Leave` or the end."""

    args: Sequence[Operand]  # the context manager


class Leave(NamedTuple):
    args: Sequence[Operand] = ()


class Free(NamedTuple):
    """Deletes these values, after their last use."""

    args: Sequence[int]


class Return(NamedTuple):
    args: Sequence[Operand]  # the result


Instruction = CallPiece | CallFunction | CallMethod | GetItem | Evaluate | Enter | Leave | Free | Return
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in Instruction.__args__}
STREAM = "stream"  # the global through which the glue gets offloaded weights
CONFORM = Reference("name", "magi_compiler.ops.outputs:conform")  # the function that checks a value's layout


class Script(NamedTuple):
    """A function as data. Its inputs are the values from 0 up to `inputs`."""

    inputs: int
    instructions: Sequence[Instruction]
    names: dict[str, Reference]  # what its global names stand for
    live: Sequence[Any] = ()  # objects with no reference, which tie the script to this process

    def to_json(self) -> list[Any]:
        return [self.inputs, [[type(each).__name__, *each] for each in self.instructions], self.names]

    @classmethod
    def from_json(cls, data: Any, live: Sequence[Any] = ()) -> "Script":
        """Parse a stored script. Raises TypeError, ValueError or KeyError if it is malformed."""
        inputs, rows, names = data
        return cls(int(inputs), [_instruction(*row) for row in rows], references_from_json(names), live)


def _instruction(kind: str, *fields: Any) -> Instruction:
    found = _KINDS[kind](*fields)
    if any(type(each) not in (int, str) for each in found.args):
        found = found._replace(args=list(map(_operand, found.args)))
    if getattr(found, "kwargs", None):
        found = found._replace(kwargs={name: _operand(each) for name, each in found.kwargs.items()})
    return found  # type: ignore[no-any-return]


def _operand(data: Any) -> Operand:
    return data if type(data) in (int, str) else Group(data[0], list(map(_operand, data[1])))


def values_in(operands: Sequence[Operand]) -> Iterator[int]:
    for operand in operands:
        if isinstance(operand, Group):
            yield from values_in(operand.items)
        elif isinstance(operand, int):
            yield operand


def used_by(instruction: Instruction) -> Iterator[int]:
    return values_in([*instruction.args, *getattr(instruction, "kwargs", {}).values()])


def defined_by(instruction: Instruction) -> Sequence[int]:
    if isinstance(instruction, CallPiece):
        return instruction.results
    return () if (result := getattr(instruction, "result", None)) is None else (result,)


def last_uses(instructions: Sequence[Instruction]) -> dict[int, int]:
    """Map each value to the position of the last instruction that uses it, not counting `Free`."""
    return {value: at for at, each in enumerate(instructions) if not isinstance(each, Free) for value in used_by(each)}


def to_python(script: Script, takes_list: bool = False) -> str:
    """Print a script as a function `run`. With `takes_list`, it takes its inputs as one list, which it empties."""
    return function_source(range(script.inputs), script.instructions, takes_list)


def function_source(parameters: Iterable[int], instructions: Sequence[Instruction], takes_list: bool) -> str:
    inputs = "".join(f"v{value}, " for value in parameters)
    lines = [f"def run({'args' if takes_list else inputs.removesuffix(', ')}):"]
    if takes_list and inputs:
        lines += [f"    {inputs}= args", "    args.clear()"]
    indent = "    "
    for instruction in instructions:
        for statement in _statements(instruction):
            lines.append(indent + statement)
        if type(instruction) in (Enter, Leave):
            indent = f"{indent}    " if type(instruction) is Enter else indent[4:]
    return "\n".join(lines) + "\n"


def _statements(instruction: Instruction) -> list[str]:
    args = list(map(_text, instruction.args))
    match instruction:
        case Free():
            return [f"del {', '.join(args)}"]
        case CallPiece(results, call, _, frees):
            targets = "".join(f"v{value}, " for value in results)
            freeing = [f"del {', '.join(map(_text, frees))}"] if frees else []
            return [f"args = [{', '.join(args)}]", *freeing, f"{targets}{'= ' if targets else ''}piece{call}(args)"]
        case CallFunction(result, function, _, kwargs):
            expression = f"{function}({_arguments(args, kwargs)})"
        case CallMethod(result, method, _, kwargs):
            expression = f"{args[0]}.{method}({_arguments(args[1:], kwargs)})"
        case GetItem(result):
            expression = f"{args[0]}[{args[1]}]"
        case Evaluate(result, template):
            expression = template.format(*args)
        case Enter():
            return [f"with {args[0]}:"]
        case Leave():
            return ["pass"]
        case Return():
            return [f"return {args[0]}"]
    return [expression if result is None else f"v{result} = {expression}"]


def _arguments(args: list[str], kwargs: dict[str, Operand]) -> str:
    return ", ".join([*args, *(f"{name}={_text(each)}" for name, each in kwargs.items())])


def _text(operand: Operand) -> str:
    if not isinstance(operand, Group):
        return operand if isinstance(operand, str) else f"v{operand}"
    items = list(map(_text, operand.items))
    if operand.kind == "dict":
        return "{" + ", ".join(map("{}: {}".format, items[::2], items[1::2])) + "}"
    if operand.kind == "tuple":
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    return f"[{', '.join(items)}]" if operand.kind == "list" else f"{operand.kind}({', '.join(items)})"
