"""Numbering the statements of a function, and finding the one that a graph break belongs to."""

import ast
import copy
import functools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from magi_compiler.frontend.breaks import operands, syntax, variables
from magi_compiler.frontend.breaks.sources import Source
from magi_compiler.frontend.breaks.variables import Exits, Names

_SEES_LOCALS = {"locals", "eval", "exec", "_getframe", "currentframe"}


class Position(NamedTuple):
    """The source line of a graph break, and the columns of its instruction if Python and torch record them."""

    line: int = 0  # 0 if it is unknown
    columns: tuple[int, ...] = ()
    is_loop: bool = False  # the break is a loop whose trip count depends on a size, or a call that leads to one


@dataclass(eq=False)
class Statement:
    """One statement of the function. Statements are numbered in source order, so nested ones follow their parent."""

    number: int
    node: Any
    parent: "Statement | None"
    block: list["Statement"]  # the statements of the block that it is in
    exits: Exits  # the variables that are live wherever control goes from it
    end: int = 0  # the number after those of the statements inside it

    @functools.cached_property
    def own_parts(self) -> list[Any]:
        """The nodes that the statement itself evaluates, without those of its nested blocks."""
        return variables.header(self.node) if variables.bodies(self.node) else [self.node]

    @functools.cached_property
    def can_be_compiled(self) -> bool:
        """Whether the statement may be compiled. Not a `def`, a `raise`, or a jump past a `finally` that assigns."""
        tries = (each for each in variables.own_nodes(self.node) if isinstance(each, variables.TRIES))
        is_late = any(variables.bound(*each.finalbody) for each in tries) and variables.jumps([self.node])
        return not (is_late or isinstance(self.node, (*variables.SCOPES, ast.Raise)))

    def lineage(self) -> Iterator["Statement"]:
        """The statement, and then each compound statement around it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()


class FunctionOutline:
    """A function's numbered statements, with its variables. The syntax tree is a copy that only `__init__` edits."""

    def __init__(self, function: types.FunctionType, source: Source, wants_statements: bool) -> None:
        code, node = function.__code__, copy.deepcopy(source.node)
        self.node = node
        self.scope = syntax.LexicalScope(code, getattr(code, "co_qualname", function.__qualname__), source.class_name)
        body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
        declarations = [each for each in variables.own_nodes(*body) if isinstance(each, ast.Global | ast.Nonlocal)]
        self.globals, self.nonlocals = (
            frozenset(name for each in declarations if isinstance(each, kind) for name in each.names)
            for kind in (ast.Global, ast.Nonlocal)
        )
        self.body = [_Normaliser(code).visit(statement) for statement in body]
        self.parameters = [each.arg for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
        own = (variables.bound(*self.body) | set(self.parameters)) - self.globals - self.nonlocals
        self.shared = variables.needing_cells(self.body, frozenset(self.parameters), frozenset(code.co_cellvars)) & own
        self.maybe_unbound = (variables.live_before(self.body, Exits()) & own).difference(self.parameters)
        self.statements: list[Statement] = []
        if wants_statements and not _sees_locals(self.body):
            operands.lower(self.body, own - self.shared - self.maybe_unbound)
            self._number(self.body, None, Exits())
        self.temporaries = frozenset(
            each.node.targets[0].id for each in self.statements if operands.is_hoisted(each.node)
        )
        self.locals = own | self.temporaries

    def _number(self, nodes: Sequence[ast.stmt], parent: Statement | None, exits: Exits) -> None:
        following = [exits]
        for node in reversed(nodes[1:]):
            following.append(exits._replace(after=variables.live_before([node], following[-1])))
        block: list[Statement] = []
        for node in nodes:
            statement = Statement(len(self.statements), node, parent, block, following.pop())
            block.append(statement)
            self.statements.append(statement)
            for inner, after in variables.blocks(node, statement.exits):
                self._number(inner, statement, after)
            statement.end = len(self.statements)

    def within(self, run: Sequence[Statement]) -> list[Statement]:
        """The given consecutive statements of one block, and all the statements nested in them."""
        return self.statements[run[0].number : run[-1].end]

    def statements_at(self, where: Position, run: Sequence[Statement]) -> list[Statement]:
        """The statements within `run` that hold the graph break at `where`, or all of `run` if none does."""
        on_line = [statement for statement in self.within(run) if _is_on_line(statement, where.line)]
        exact = [statement for statement in on_line if _has_instruction_at(statement, where)]
        return exact[-1:] or on_line or list(run)

    def bound_before(self, statement: Statement) -> Names:
        """The variables that may hold a value when the statement is reached."""
        loops = [
            each for each in statement.lineage() if isinstance(each.node, ast.For | ast.While) and each is not statement
        ]
        earlier = self.statements[: loops[-1].end if loops else statement.number]
        parts = (part for each in earlier for part in each.own_parts)
        return variables.bound(*parts).union(self.parameters, variables.caught_in(self.body))


def _is_on_line(statement: Statement, line: int) -> bool:
    parts = (getattr(part, "context_expr", part) for part in statement.own_parts)
    return statement.node.lineno == line or any(part.lineno <= line <= part.end_lineno for part in parts)


def _has_instruction_at(statement: Statement, where: Position) -> bool:
    """Whether the statement has an instruction at `where`. Reading a temporary counts only for the jump of an `if`."""
    nodes = (statement.node, *(node for part in statement.own_parts for node in ast.walk(part)))
    is_branch = isinstance(statement.node, ast.If)
    return any(_is_at(node, where) for node in nodes if is_branch or not operands.is_temporary(node))


def _is_at(node: Any, where: Position) -> bool:
    if where.columns[1:] != (getattr(node, "end_col_offset", None),):
        return False
    named = operands.as_written(getattr(node, "func", node))
    if isinstance(named, ast.Attribute) and node.lineno != named.end_lineno == where.line:
        return True  # Python places an attribute, and the call of a method, on the line of its name
    return (node.lineno, node.col_offset) == (where.line, where.columns[0])


def _sees_locals(body: Sequence[ast.stmt]) -> bool:
    """Whether the code may inspect its own frame, as with `locals()`. Rewriting would change what it finds."""
    calls = (node for node in variables.own_nodes(*body) if isinstance(node, ast.Call))
    names = ((getattr(call.func, "id", None) or getattr(call.func, "attr", None), call) for call in calls)
    return any(
        (name in _SEES_LOCALS and (name != "eval" or call.args)) or (name in ("vars", "dir") and not call.args)
        for name, call in names
    )


class _Normaliser(syntax.OwnScope):
    """Rewrites what would change its meaning if moved to another function, such as `global` or a bare `super()`."""

    def __init__(self, code: types.CodeType) -> None:
        self.code = code

    def visit_Global(self, node: ast.stmt) -> Any:
        return syntax.parsed("pass", node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        self.generic_visit(node)
        if node.value is None and isinstance(node.target, ast.Name):  # it binds nothing, but makes the name a local
            return syntax.parsed(f"if False: {node.target.id} = None", node)
        return node if node.value is None else ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_Return(self, node: Any) -> Any:
        """Turn a conditional expression into an `if` statement, so that its branches can be regions."""
        if not isinstance(choice := node.value, ast.IfExp):
            return self.generic_visit(node)
        branches = [copy.copy(node), copy.deepcopy(node)]
        for branch, value in zip(branches, (choice.body, choice.orelse), strict=True):
            ast.copy_location(branch, value).value = value
        return self.visit(ast.copy_location(ast.If(choice.test, branches[:1], branches[1:]), node))

    visit_Assign = visit_Return

    def visit_Call(self, node: ast.Call) -> Any:
        is_bare_super = isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args
        if is_bare_super and self.code.co_argcount and "__class__" in self.code.co_freevars:
            return syntax.parsed(f"super(__class__, {self.code.co_varnames[0]})", node).value
        return self.generic_visit(node)
