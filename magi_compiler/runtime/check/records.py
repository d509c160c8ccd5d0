"""The arguments and the result of a check: the comparison of a compiled piece with its graph run op by op."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from magi_compiler.runtime.check.layouts import Orders
from magi_compiler.runtime.functions import PieceFunction

# Compiles a function, with dynamic dims wherever an argument has one of the given sizes.
Compile = Callable[[Callable[..., Any], frozenset[int]], PieceFunction]


class Use(NamedTuple):
    """A compiled subgraph to check, and how one program uses its outputs."""

    name: str  # for messages
    compiled: PieceFunction
    owners: Sequence[int]  # which outputs share memory, for `aliasing`
    visible: tuple[int, ...]  # the outputs whose strides the caller or an eager op can see
    compile: Compile | None  # for finding the op at fault, if the settings allow a compile
    folder: Path | None  # for a script that reproduces a fault


class Finding(NamedTuple):
    """The result of comparing a compiled subgraph with eager. It passed if `fault` and `unchecked` are empty."""

    fault: str = ""
    unchecked: str = ""  # why the two forms could not be compared
    reproducer: str = ""
    is_lasting: bool = True  # False if another process might find otherwise, as when memory is short
    eager_raises: bool = False
    orders: Orders = ()  # it passed only with its outputs copied into these layouts
