"""Making Python functions from generated source, and from scripts: the instruction lists of `script.py`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from magi_compiler.fingerprint import references
from magi_compiler.fingerprint.literals import NAMESPACE
from magi_compiler.guards.checker import compiled
from magi_compiler.runtime.script import Script, to_python

# A piece empties the list that it is given, so that each input is freed after its last use.
PieceFunction = Callable[[list[Any]], Sequence[Any]]


def load_script(
    script: Script, extra: Mapping[str, Any], takes_list: bool = False, prologue: str = ""
) -> Callable[..., Any]:
    """Turn a script into a Python function. `extra` adds or replaces globals, and `prologue` is a first statement."""
    names = {name: references.resolve(each, script.live) for name, each in script.names.items()}
    source = to_python(script, takes_list)
    return instantiate(source.replace("\n", f"\n    {prologue}\n", 1) if prologue else source, {**names, **extra})


def instantiate(source: str, names: Mapping[str, Any]) -> Callable[..., Any]:
    """Execute the source with these globals, and return the function `run` that it defines."""
    scope = {**NAMESPACE, **names}
    exec(compiled(source, "graph"), scope)
    return scope.pop("run")  # type: ignore[no-any-return]


def taking_list(function: Callable[..., Sequence[Any]]) -> PieceFunction:
    def call(args: list[Any]) -> Sequence[Any]:
        inputs = tuple(args)
        args.clear()
        return function(*inputs)

    return call
