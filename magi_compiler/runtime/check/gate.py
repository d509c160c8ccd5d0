"""The test, at the start of each compiled call, of whether its subgraphs (*pieces*) must be compared with eager.

The test is one set look-up of the call's *class of sizes*, which is the bit lengths of its dynamic sizes. Once every
piece has passed in a class, calls of that class go straight to the compiled pieces.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from magi_compiler.runtime.check.records import Use
from magi_compiler.runtime.check.verdicts import Checks, Verdicts
from magi_compiler.runtime.functions import PieceFunction, load_script
from magi_compiler.runtime.program import Glue
from magi_compiler.runtime.script import CallPiece, Operand


class _Everything:
    def __contains__(self, key: Any) -> bool:
        return True


class Gate:
    """Sends a program's calls through the comparison with eager, until their class of sizes has passed it.

    `loaded` has the compiled function of each distinct piece.
    """

    def __init__(self, glue: Glue, loaded: list[PieceFunction], checks: Checks | None, folder: Path | None) -> None:
        self._glue = glue
        self._passed: set[tuple[int, ...]] = set()  # the classes of sizes that are let through
        self._checked: dict[int, tuple[Verdicts, Use]] = {}  # by piece
        for piece, name in enumerate(glue.pieces):
            if checks is not None and (verdicts := checks.verdicts_on(name)) is not None:
                calls = [call for call in glue.calls if call.piece == piece]
                visible = tuple(sorted({at for call in calls for at in call.visible}))
                use = Use(f"Piece {piece + 1}", loaded[piece], calls[0].owners or [], visible, checks.compile, folder)
                self._checked[piece] = (verdicts, use)
                verdicts.gates.add(self)
        self._sizes: set[tuple[int, tuple[Operand, ...]]] = set()  # each checked piece, with the sizes of one call
        for each in glue.script.instructions:
            if isinstance(each, CallPiece) and (piece := glue.calls[each.call].piece) in self._checked:
                self._sizes.add((piece, tuple(each.args[: self._checked[piece][0].baseline.symbols])))
        operands = {size for _, sizes in self._sizes for size in sizes if isinstance(size, int)}
        self._inputs = sorted(size for size in operands if size < glue.script.inputs)
        self._sees_all_sizes = len(self._inputs) == len(operands)  # not one that depends on data

    @property
    def notes(self) -> list[str]:
        return [note for verdicts, _ in self._checked.values() for note in verdicts.notes]

    @property
    def condition(self) -> tuple[list[int], set[tuple[int, ...]] | None]:
        """The positions of the inputs that decide a call's class of sizes, and the classes that have passed.

        The second is None if callers need not test the class: no piece is checked, or each piece tests its own sizes.
        """
        return self._inputs, self._passed if self._checked and self._sees_all_sizes else None

    def around(self, functions: list[PieceFunction]) -> list[PieceFunction]:
        """Wrap each piece's function so that it is compared with eager first, and runs op by op if it has failed."""

        def gated(piece: int, function: PieceFunction) -> PieceFunction:
            if piece not in self._checked:
                return function
            verdicts, use = self._checked[piece]
            return functools.partial(verdicts.call, use, function)

        return [gated(call.piece, function) for call, function in zip(self._glue.calls, functions, strict=True)]

    def load(self, scope: Mapping[str, Any], gated_pieces: Mapping[str, Any]) -> Callable[..., Any]:
        """Make the graph's function, with globals `scope`. For unchecked sizes it calls `gated_pieces` instead."""
        script = self._glue.script
        if not self._checked:
            return load_script(script, scope)
        if not self._sees_all_sizes:
            return load_script(script, {**scope, **gated_pieces})
        size_class = "".join(f"v{at}.bit_length(), " for at in self._inputs)
        inputs = ", ".join(f"v{at}" for at in range(script.inputs))
        prologue = f"if ({size_class}) not in passed: return run_gated({inputs})"
        run = load_script(script, {**scope, "passed": self._passed}, prologue=prologue)
        gated = types.FunctionType(run.__code__, {**run.__globals__, **gated_pieces, "passed": _Everything()})
        run.__globals__["run_gated"] = functools.partial(self._run_gated, gated)
        return run

    def _run_gated(self, gated: Callable[..., Any], *inputs: Any) -> Any:
        outputs = gated(*inputs)
        if all(self._is_allowed(piece, sizes, inputs) for piece, sizes in self._sizes):
            self._passed.add(tuple(inputs[at].bit_length() for at in self._inputs))
        return outputs

    def _is_allowed(self, piece: int, sizes: Sequence[Any], inputs: Sequence[Any]) -> bool:
        verdicts, use = self._checked[piece]
        return verdicts.allows([inputs[size] if isinstance(size, int) else int(size) for size in sizes], use)

    def close(self) -> None:
        """Forget the sizes that have passed, because a piece has failed its check, perhaps in another program."""
        self._passed.clear()
