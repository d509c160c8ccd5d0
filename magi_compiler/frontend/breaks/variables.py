"""Liveness analysis on a function's syntax tree: which variables each statement binds, reads and still needs."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Names = frozenset[str]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
SCOPES = (*_DEFINITIONS, ast.Lambda)
TRIES: tuple[Any, ...] = (ast.Try, getattr(ast, "TryStar", ast.Try))
_WORK = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript)


class Exits(NamedTuple):
    """The variables that are live at each place to which control may go from a statement."""

    after: Names = frozenset()
    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_raise: Names = frozenset()  # also those that a `finally` reads, which a `return` reaches too


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Walk the trees, skipping the bodies of nested functions and classes, and the targets of comprehensions."""
    for node in roots:
        yield node
        for field, value in ast.iter_fields(node):
            if (field == "body" and isinstance(node, SCOPES)) or (field, type(node)) == ("target", ast.comprehension):
                continue
            children = value if isinstance(value, list) else [value]
            yield from own_nodes(*(each for each in children if isinstance(each, ast.AST)))


def bound(*roots: ast.AST) -> Names:
    """The names that the nodes may bind or unbind."""
    found: set[str | None] = set()
    for node in own_nodes(*roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            found.add(node.name)
        elif isinstance(node, ast.MatchMapping):
            found.add(node.rest)
    return frozenset(filter(None, found))


def read(*roots: ast.AST | None) -> Names:
    """The names that the nodes may read. Reads in nested scopes count too, which errs on the safe side."""
    found = set()
    for node in (node for root in roots if root is not None for node in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return frozenset(found)


def does_work(statements: Iterable[ast.stmt]) -> bool:
    return any(isinstance(node, _WORK) for node in own_nodes(*statements))


def jumps(nodes: Sequence[ast.AST], is_in_loop: bool = False) -> list[ast.AST]:
    """The `return`, `break` and `continue` statements that transfer control out of the given nodes."""
    found: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not is_in_loop):
            found.append(node)
        elif isinstance(node, ast.For | ast.While):
            found += jumps(node.body, True) + jumps(node.orelse, is_in_loop)
        else:
            found += [jump for block in bodies(node) for jump in jumps(block, is_in_loop)]
    return found


def _assigned(*targets: ast.expr | None) -> Names:
    """The names that an assignment to these targets is sure to bind."""
    found: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Name):
            found.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            found |= _assigned(*target.elts)
        elif isinstance(target, ast.Starred):
            found |= _assigned(target.value)
    return frozenset(found)


def live_before(statements: Sequence[ast.stmt], exits: Exits) -> Names:
    """The names whose values at the start of these statements may still be read."""
    live = exits.after
    for statement in reversed(statements):
        live = _live_before(statement, exits._replace(after=live)) | exits.on_raise
    return live


def _live_before(node: Any, exits: Exits) -> Names:
    if isinstance(node, ast.Break | ast.Continue):
        return exits.on_break if isinstance(node, ast.Break) else exits.on_continue
    if isinstance(node, ast.Return | ast.Raise):
        return read(node)
    if isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and node.value):
        return read(node) | (exits.after - _assigned(*node.targets if isinstance(node, ast.Assign) else [node.target]))
    if isinstance(node, (*_DEFINITIONS, ast.Import, ast.ImportFrom)):
        return read(node) | (exits.after - (bound(node) if not isinstance(node, _DEFINITIONS) else {node.name}))
    if not (inner := blocks(node, exits)):
        return read(node) | exits.after
    live = [live_before(block, after) for block, after in inner]
    if isinstance(node, ast.For):
        live[0] -= _assigned(node.target)
    if isinstance(node, TRIES):  # the other blocks are reached only through the body
        return live[0]
    is_skippable = isinstance(node, ast.With | ast.Match)
    return read(*header(node)).union(*live, exits.after if is_skippable else ())


def header(node: Any) -> list[Any]:
    """The parts of a compound statement that are in none of its blocks."""
    found = [getattr(node, field, None) for field in ("test", "target", "iter", "subject")]
    found += [*getattr(node, "items", ()), *(handler.type for handler in getattr(node, "handlers", ()))]
    found += [part for case in getattr(node, "cases", ()) for part in (case.pattern, case.guard)]
    return [each for each in found if each is not None]


def bodies(node: Any) -> list[list[ast.stmt]]:
    """The nested blocks of a compound statement, in source order."""
    if isinstance(node, (*SCOPES, ast.expr)):
        return []
    clauses = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    found = [getattr(each, "body", None) for each in clauses]
    found += [getattr(node, field, None) for field in ("orelse", "finalbody")]
    return [each for each in found if each is not None]


def blocks(node: Any, exits: Exits) -> list[tuple[list[ast.stmt], Exits]]:
    """The blocks of a compound statement, each with the variables that are live at its exits."""
    if isinstance(node, ast.If):
        return [(node.body, exits), (node.orelse, exits)]
    if isinstance(node, ast.Match):
        return [(case.body, exits) for case in node.cases]
    if isinstance(node, ast.With):  # a context manager may swallow an exception
        return [(node.body, exits._replace(on_raise=exits.on_raise | exits.after))]
    if isinstance(node, ast.For | ast.While):
        last = live_before(node.orelse, exits) | read(getattr(node, "test", None), getattr(node, "target", None))
        again = live_before(node.body, Exits(last, exits.after, last, exits.on_raise))
        top = last | (again - _assigned(getattr(node, "target", None)))
        return [(node.body, Exits(top, exits.after, top, exits.on_raise)), (node.orelse, exits)]
    if isinstance(node, TRIES):
        final = live_before(node.finalbody, Exits())
        inner = Exits(*(names | final for names in exits))
        handlers = [(handler.body, inner) for handler in node.handlers]
        needed = (live_before(handler.body, inner) - _caught_as(handler) for handler in node.handlers)
        caught = inner.on_raise.union(read(*header(node)), *needed)
        body = inner._replace(after=live_before(node.orelse, inner), on_raise=caught)
        anywhere = exits._replace(after=exits.after.union(*exits))
        return [(node.body, body), *handlers, (node.orelse, inner), (node.finalbody, anywhere)]
    return []


def needing_cells(body: Sequence[ast.stmt], parameters: Names, captured: Names) -> Names:
    """The locals that compiled statements must share with Python through cells. Nested scopes use those in `captured`.

    They are the ones that may be read after a `del`, those that a closure may see change, and those that a handler
    shares with other statements.
    """
    nodes = list(own_nodes(*body))
    deleted = frozenset().union(*_read_after_deletion(body, Exits()))
    closures = [node for node in nodes if isinstance(node, (*SCOPES, ast.GeneratorExp))]
    inner = [node for closure in closures for node in ast.walk(closure)]
    rebound = {name for node in inner if isinstance(node, ast.Nonlocal) for name in node.names}
    rebound |= bound(*(node for node in closures if isinstance(node, ast.GeneratorExp)))
    seen = {name for name in read(*closures) & bound(*body) if name in captured or name.startswith("__")}
    caught = caught_in(body) & (bound(*(node for node in nodes if not _has_statements(node))) | parameters)
    return (bound(*body) | parameters) & (deleted | rebound | seen | caught)


def _has_statements(node: ast.AST) -> bool:
    return isinstance(node, ast.ExceptHandler | ast.match_case) or bool(bodies(node))


def caught_in(statements: Sequence[ast.stmt]) -> Names:
    """The names that `except ... as name` binds anywhere in the statements."""
    return _caught_as(*(node for node in own_nodes(*statements) if isinstance(node, ast.ExceptHandler)))


def _read_after_deletion(statements: Sequence[ast.stmt], exits: Exits) -> Iterator[Names]:
    """Yield the names that may be read after a `del`, or the end of `except ... as name`, has unbound them."""
    for statement in reversed(statements):
        if isinstance(statement, ast.Delete):
            yield bound(statement) & (exits.after | exits.on_raise)
        yield _caught_as(*getattr(statement, "handlers", ())) & exits.after.union(*exits)
        for block, after in blocks(statement, exits):
            yield from _read_after_deletion(block, after)
        exits = exits._replace(after=live_before([statement], exits))


def _caught_as(*handlers: ast.ExceptHandler) -> Names:
    return frozenset(handler.name for handler in handlers if handler.name)
