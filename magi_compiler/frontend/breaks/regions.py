"""Turning a run of statements between graph breaks into a function for the compiler, called a *region*.

A region takes the variables that it reads, and returns those that it may have written. `y = x.sin(); z = y + 1`,
after which only `z` is read, becomes:

    def magi_region(x):
        y = z = UNCHANGED
        y = x.sin()
        z = y + 1
        return ONWARD, None, (z,), (y,)

The last tuple has the variables that nothing reads again. They still keep alive what they hold, as in Python, and the
trace replaces each by just that part of it which was there before the region.
"""

import ast
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from magi_compiler._torch.frames import REGION
from magi_compiler.frontend.breaks import operands, syntax, variables
from magi_compiler.frontend.breaks.outline import FunctionOutline, Statement
from magi_compiler.frontend.breaks.variables import Exits, Names

UNCHANGED = "<unchanged by a region of magi_compiler>"
ONWARD = 0  # the region has run to its end
JUMPS: dict[type, int] = {ast.Return: -1, ast.Break: -2, ast.Continue: -3}  # the other ways out of a region

Slots = tuple[int, ...]  # the positions of variables among a frame's cells


class VariableUse(NamedTuple):
    """The statements of a region that first read, and first overwrite, the value that a variable holds on entry."""

    slot: int
    reader: Statement | None  # the first statement that reads it
    releaser: Statement | None  # the first statement that may drop the reference to it


class Region:
    """The code of a run of statements, and how values pass between it and a frame.

    `slots` is keyed by mangled name. `unbound` are the variables that it may read and that have no value yet. It shares
    their cells with the frame, as it does those of the outline's `shared`.
    """

    def __init__(
        self, outline: FunctionOutline, run: Sequence[Statement], slots: Mapping[str, int], unbound: Names
    ) -> None:
        self.run, self.end = run, run[-1].end
        self._outline, self._slots, self._shared = outline, slots, outline.shared | unbound
        nodes, exits = [statement.node for statement in run], run[-1].exits
        passed = outline.locals - self._shared
        inputs = variables.live_before(nodes, Exits()) & passed
        written = (variables.bound(*nodes) & passed) - variables.caught_in(nodes)
        live = {
            ONWARD: exits.after,
            JUMPS[ast.Return]: exits.on_raise,
            JUMPS[ast.Break]: exits.on_break,
            JUMPS[ast.Continue]: exits.on_continue,
        }
        outputs = {way: (written & names, written - names - outline.temporaries) for way, names in live.items()}
        if run[0].parent is None:  # nothing of the function runs after the return
            outputs[JUMPS[ast.Return]] = (frozenset(), frozenset())
        self.code = self._compiled(inputs, written, outputs)
        self.name = f"{outline.scope.qualified_name} (region {run[0].number}-{self.end - 1})"
        self.closure = tuple(slots[name] for name in self.code.co_freevars)
        self.inputs = self._slots_of(inputs)
        self.maybe_unbound = {name: self._slots_of([name])[0] for name in inputs & outline.maybe_unbound}
        self.consumed = self._slots_of(inputs & outline.temporaries)
        own: Any = (each for statement in reversed(run) for part in statement.own_parts for each in ast.walk(part))
        self.as_written = {each.id: operands.source_text(each) for each in own if operands.as_written(each) is not each}
        self.outputs = {way: self._slots_of(needed) + self._slots_of(kept) for way, (needed, kept) in outputs.items()}
        self.uses = self._uses(inputs)

    def _slots_of(self, names: Iterable[str]) -> Slots:
        return tuple(self._slots[self._outline.scope.mangled(name)] for name in sorted(names))

    def _compiled(self, inputs: Names, written: Names, outputs: dict[int, tuple[Names, Names]]) -> Any:
        outline, first = self._outline, self.run[0].node
        body = copy.deepcopy([statement.node for statement in self.run])
        shared = variables.bound(*body) & (self._shared | outline.nonlocals)
        leaving = _Leaving(variables.jumps(body), outputs, written)
        block = self._under_handlers(leaving.visit(ast.Module(body, [])).body)
        opening = [
            *syntax.declaration("global", outline.globals, first),
            *syntax.declaration("nonlocal", shared, first),
        ]
        opening += [syntax.parsed(f"{name} = {UNCHANGED!r}", first) for name in sorted(written - inputs)]
        tree = syntax.definition(sorted(inputs), [*opening, *block, leaving.exit(ONWARD, body[-1])], first)
        return outline.scope.compiled(tree, self._shared).replace(co_name=REGION)

    def _under_handlers(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """Wrap the block in re-raising copies of the enclosing handlers, so the trace breaks at ops that may raise."""
        for statement in self.run[0].lineage():
            if (
                statement.parent
                and isinstance(statement.parent.node, variables.TRIES)
                and statement.node in statement.parent.node.body
            ):
                for handler in statement.parent.node.handlers:
                    block = [mirror := syntax.parsed("try: pass\nexcept BaseException: raise", block[0], body=block)]
                    if handler.type and not variables.read(handler.type) & self._outline.locals:
                        mirror.handlers[0].type = copy.deepcopy(handler.type)
        return block

    def _uses(self, inputs: Names) -> list[VariableUse]:
        outline, statements = self._outline, self._outline.within(self.run)
        readers: dict[str, Statement] = {}
        releasers: dict[str, Statement] = {}
        for statement in reversed(statements):
            readers.update(dict.fromkeys(variables.read(*statement.own_parts) & (inputs | self._shared), statement))
            releasers.update(dict.fromkeys(variables.bound(*statement.own_parts) - outline.temporaries, statement))
        releasers.update({name: statement for name, statement in readers.items() if name in outline.temporaries})
        names = sorted((readers.keys() | releasers.keys()) & outline.locals & outline.bound_before(self.run[0]))
        return [VariableUse(self._slots_of([name])[0], readers.get(name), releasers.get(name)) for name in names]


class _Leaving(syntax.OwnScope):
    """Turns each jump out of a region into a return, and `del` of a variable that is returned into an assignment."""

    def __init__(self, jumps: Sequence[ast.AST], outputs: dict[int, tuple[Names, Names]], written: Names) -> None:
        self.jumps, self.outputs, self.written = jumps, outputs, written

    def exit(self, way: int, place: Any, result: Any = None) -> Any:
        needed, kept = (syntax.tuple_of(sorted(names)) for names in self.outputs[way])
        made = syntax.parsed(f"return {way}, None, {needed}, {kept}", place)
        made.value.elts[1] = result or made.value.elts[1]
        return made

    def visit(self, node: Any) -> Any:
        if node in self.jumps:
            return self.exit(JUMPS[type(node)], node, getattr(node, "value", None))
        return super().visit(node)

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        made = []
        for target in node.targets:
            if isinstance(target, ast.Tuple | ast.List):
                made += self.visit_Delete(ast.copy_location(ast.Delete(target.elts), node))
            elif isinstance(target, ast.Name) and target.id in self.written:
                made.append(syntax.parsed(f"{target.id} = None", node))
            else:
                made.append(ast.copy_location(ast.Delete([target]), node))
        return made or [syntax.parsed("pass", node)]
