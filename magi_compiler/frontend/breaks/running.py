"""Running a function that has graph breaks: calling its compiled *regions*, and passing variables in and out.

A region is a run of statements between breaks, compiled as a function of its own.
"""

import functools
import types
import weakref
from collections.abc import Callable, Iterator, MappingView, Sequence
from typing import Any, NamedTuple

import torch

from magi_compiler.frontend.breaks import loops, operands, rewrite, variables
from magi_compiler.frontend.breaks.outline import FunctionOutline, Position, Statement
from magi_compiler.frontend.breaks.regions import ONWARD, UNCHANGED, Region, VariableUse
from magi_compiler.frontend.breaks.rewrite import Hook
from magi_compiler.frontend.breaks.variables import Names
from magi_compiler.runtime.signature import AS_WRITTEN

_OPAQUE = (Iterator, MappingView, BaseException, weakref.ref)
_EMPTY = types.CellType()  # comparing a cell with it does not look at the contents
_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)


class NotCompiled(NamedTuple):
    """Returned in place of a result when a function or region was not run compiled. It says where the break is."""

    where: Position | None  # of the break; None if all of it is to run in Python, with all that it calls


UNCOMPILED = NotCompiled(None)
RunRegion = Callable[[types.FunctionType, tuple[Any, ...]], Any]  # returns what the region does, or a `NotCompiled`


def uncompiled(callee: Any) -> Any:
    """The call hook that leaves a callee uncompiled. `partial` is written in C, and so adds no frame."""
    return functools.partial(functools.partial, callee) if callable(callee) else callee


class Rewritten:
    """A function rewritten to run regions. Each region is made only once, so that equal layers run the same code."""

    def __init__(self, outline: FunctionOutline, hook: Hook, run_region: RunRegion) -> None:
        self.outline, self.hook, self.run_region = outline, hook, run_region
        self.slots = {name: slot for slot, name in enumerate(rewrite.cell_names(outline))}
        self._code, self._binder = rewrite.with_regions(outline, hook), rewrite.binder(outline)
        self._regions: dict[tuple[int, int, Names], Region] = {}
        self._region_maps: dict[tuple[frozenset[int], frozenset[int]], _RegionMap] = {}

    def prepare(
        self, function: types.FunctionType, where: Position, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[[], Any]:
        """Bind the arguments and return the call as a thunk, given the position of the function's first break."""
        region_map = self.region_map(frozenset(), frozenset()).with_break(where, self.outline.statements[0].block)
        arguments = rewrite.with_code(function, self._binder)(*args, **kwargs)
        arguments.append(functools.partial(Frame, self, region_map))
        call = rewrite.with_code(function, self._code)
        call.__defaults__ = (arguments,)
        return call

    def region_map(self, in_python: frozenset[int], sequences: frozenset[int]) -> "_RegionMap":
        key = (in_python, sequences)
        return self._region_maps.get(key) or self._region_maps.setdefault(key, _RegionMap(self, *key))

    def region(self, run: Sequence[Statement], unbound: Names = frozenset()) -> Region:
        key = (run[0].number, run[-1].end, unbound)
        return self._regions.get(key) or self._regions.setdefault(key, Region(self.outline, run, self.slots, unbound))


class _RegionMap:
    """The statements that a call has so far found to need Python, and the regions between them."""

    def __init__(self, rewritten: Rewritten, in_python: frozenset[int], sequences: frozenset[int]) -> None:
        self.rewritten, self.in_python = rewritten, in_python
        self.sequences = sequences  # the slots of lists whose length may depend on a loop's trip count
        self.region_at, self.leaving = functools.cache(self._region_at), functools.cache(self._leaving)
        self._after_break: dict[tuple[Position, Statement, Statement], _RegionMap] = {}

    def with_break(self, where: Position, run: Sequence[Statement]) -> "_RegionMap":
        if (key := (where, run[0], run[-1])) not in self._after_break:
            region_map = self
            for statement in self.rewritten.outline.statements_at(where, run):
                region_map = region_map.leaving(statement, where.is_loop)
            self._after_break[key] = region_map
        return self._after_break[key]

    def _leaving(self, statement: Statement, follows_loop: bool) -> "_RegionMap":
        """A copy of the map that also leaves this statement to Python, along with the compound statements around it."""
        outline, slots = self.rewritten.outline, self.rewritten.slots
        statements, sequences = loops.around(outline, statement) if follows_loop else ([statement], ())
        in_python = self.in_python.union(outer.number for each in statements for outer in each.lineage())
        return self.rewritten.region_map(
            in_python, self.sequences.union(slots[outline.scope.mangled(x)] for x in sequences)
        )

    def _region_at(self, number: int) -> Region | None:
        first, run = self.rewritten.outline.statements[number], []
        for statement in first.block[first.block.index(first) :]:
            if statement.number in self.in_python or not statement.can_be_compiled:
                break
            run.append(statement)
        while run and operands.is_hoisted(run[-1].node) and not operands.looks_like_tensor_work(run[-1].node):
            run.pop()
        return self.rewritten.region(run) if variables.does_work(statement.node for statement in run) else None


class Frame:
    """The state of one call. It shares the cells in which the rewritten function keeps its variables."""

    def __init__(self, rewritten: Rewritten, region_map: _RegionMap, over_variables: types.FunctionType) -> None:
        self._rewritten, self._region_map = rewritten, region_map
        self._cells = over_variables.__closure__ or ()
        self._globals = over_variables.__globals__
        self._hook = self._cells[rewritten.slots[rewrite.HOOK]]
        self._uncompiled = range(0)  # the later statements of a region that is running in Python
        self.results: list[Any] = []  # holds the function's result, when a region has returned it

    def run(self, number: int) -> int:
        """Run the region that starts at this statement, if any. Returns the next statement, or the region's jump."""
        if number in self._uncompiled:
            return number
        self._uncompiled, self._hook.cell_contents = range(0), self._rewritten.hook
        while (region := self._region_map.region_at(number)) is not None:
            if unbound := [name for name, slot in region.maybe_unbound.items() if self._cells[slot] == _EMPTY]:
                region = self._rewritten.region(region.run, frozenset(unbound))
            if (region_map := next(filter(None, map(self._region_map_around, region.uses)), None)) is not None:
                self._region_map = region_map
            elif type(outcome := self._call(region)) is not NotCompiled:
                return self._leave(region, *outcome)
            elif outcome.where is not None:
                self._region_map = self._region_map.with_break(outcome.where, region.run)
            else:
                self._uncompiled, self._hook.cell_contents = range(number + 1, region.end), uncompiled
                break
        return number

    def _region_map_around(self, use: VariableUse) -> _RegionMap | None:
        """Leave one more statement to Python if a variable's value needs that, as an iterator does. None if not."""
        cell = self._cells[use.slot]
        if cell == _EMPTY or type(value := cell.cell_contents) is torch.Tensor:
            return None
        if use.reader and use.slot in self._region_map.sequences and type(value) in (list, tuple):
            return self._region_map.leaving(use.reader, True)
        if use.reader and _is_opaque(value):
            return self._region_map.leaving(use.reader, False)
        return (
            self._region_map.leaving(use.releaser, False) if use.releaser and hasattr(type(value), "__del__") else None
        )

    def _call(self, region: Region) -> Any:
        cells = self._cells
        function = types.FunctionType(region.code, self._globals, None, None, tuple([cells[i] for i in region.closure]))
        function.__qualname__, vars(function)[AS_WRITTEN] = region.name, region.as_written
        return self._rewritten.run_region(function, tuple([cells[slot].cell_contents for slot in region.inputs]))

    def _leave(self, region: Region, way: int, result: Any, needed: tuple[Any, ...], kept: tuple[Any, ...]) -> int:
        cells = self._cells
        for slot in region.consumed:
            cells[slot].cell_contents = None
        for slot, value in zip(region.outputs[way], needed + kept, strict=True):
            if type(value) is not str or value != UNCHANGED:
                cells[slot].cell_contents = value
        self.results[:] = [result]
        return region.end if way == ONWARD else way


def _is_opaque(value: Any) -> bool:
    """Whether no guard can see what the value holds or refers to, as with an iterator or a list's `append`."""
    if type(value) in _C_METHODS:
        return not isinstance(value.__self__, types.ModuleType | type | None)
    return issubclass(type(value), _OPAQUE)
