"""Making a function's code anew, with one line left to Python.

Each run of statements around that line becomes a *region*: a nested function that takes the variables it reads and
returns those that are read later. Every call that remains first hands its callee to a hook, which may return a compiled
stand-in. So `y = x.sin(); print(y); return y + 1` becomes, in effect:

    def region(x):
        y = x.sin()
        return (y,)
    (y,) = hook(region)(x)
    hook(print)(y)
    def region(y):
        return y + 1
    return hook(region)(y)

A region that has a further break is rewritten in the same way. The file and the line numbers stay the function's own.
"""

import ast
import copy
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler.fingerprint.digests import nested_code
from magi_compiler.frontend.frames import operands, sources, variables
from magi_compiler.frontend.frames.operands import Position
from magi_compiler.frontend.frames.sources import Source
from magi_compiler.frontend.frames.variables import Exits, Names

EVERY_STATEMENT = 0  # as a line: the outermost statements stay in Python, and the blocks inside them are regions
NO_REGIONS = -1  # as a line: everything stays in Python
REGION = "magi_region"  # how the name of each region begins
_HOOK = "<the hook of magi_compiler>"  # a constant that stands for the hook until the code has been compiled
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_WORK = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript)
_SEES_LOCALS = {"locals", "eval", "exec", "_getframe", "currentframe"}


def suspends(code: types.CodeType) -> bool:
    return bool(code.co_flags & _SUSPENDS)


def rewritten(function: types.FunctionType, where: Position, hook: Callable[[Any], Any]) -> types.CodeType | None:
    """The new code, for `with_code`. None if the function cannot be rewritten."""
    code, source = function.__code__, sources.source_of(function)
    if source is None or suspends(code):
        return None
    tree = _Rewriter(copy.deepcopy(source.node), code, where).function()
    outer = _definition("magi_outer", code.co_freevars, [tree], tree)
    if source.class_name is not None:
        outer = _parsed(f"class {source.class_name}: pass", tree, body=[outer])
    module = sources.compiled([ast.fix_missing_locations(outer)], code)
    made = next(each for each in nested_code(module) if each.co_name == tree.name)
    made = _renamed(_with_hook(made, hook), getattr(made, "co_qualname", ""), getattr(code, "co_qualname", ""))
    sources.remember(made, Source(tree, source.class_name))
    return made.replace(co_name=code.co_name)


def with_code(function: types.FunctionType, code: types.CodeType) -> types.FunctionType:
    """A function that runs rewritten code on the original's globals, closure and defaults."""
    closure = function.__closure__
    if code.co_freevars != (names := function.__code__.co_freevars):
        closure = tuple((closure or ())[names.index(name)] for name in code.co_freevars)
    made = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def hollow(function: types.FunctionType) -> types.FunctionType:
    """The same function with an empty closure, which keeps no tensor alive."""
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    return types.FunctionType(function.__code__, function.__globals__, None, None, cells)


def _with_hook(code: types.CodeType, hook: Any) -> types.CodeType:
    def replaced(value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _with_hook(value, hook)
        return hook if type(value) is str and value == _HOOK else value

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _renamed(code: types.CodeType, old: str, new: str) -> types.CodeType:
    """Give the code and all inside it the qualified names that they had. Python 3.10 keeps none there."""
    if not old:
        return code
    inner = tuple(_renamed(each, old, new) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    named: dict[str, Any] = {"co_qualname": getattr(code, "co_qualname", "").replace(old, new, 1)}
    return code.replace(co_consts=inner, **named)


class _Rewriter:
    def __init__(self, node: sources.Function, code: types.CodeType, where: Position) -> None:
        self.node, self.code, line = node, code, where.line
        body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
        self.line = NO_REGIONS if _sees_locals(body) else line
        if self.line > 0 and not any(_covers(statement, line) for statement in body):
            self.line = EVERY_STATEMENT
        declarations = [each for each in variables.own_nodes(*body) if isinstance(each, ast.Global | ast.Nonlocal)]
        self.globals, self.nonlocals = (
            frozenset(name for each in declarations if isinstance(each, kind) for name in each.names)
            for kind in (ast.Global, ast.Nonlocal)
        )
        self.body = [_Normaliser(code).visit(statement) for statement in body]
        self.staying: ast.stmt | None = None  # if set, the one statement on that line that has the break
        self.parameters = frozenset(each.arg for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg))
        self.locals = (variables.bound(*self.body) | self.parameters) - self.globals - self.nonlocals
        self.cells = variables.needing_cells(self.body, self.parameters, frozenset(code.co_cellvars)) & self.locals
        if self.line > 0:
            self._take_apart(self.body, where)
            self.locals |= variables.bound(*self.body) - self.globals - self.nonlocals
        self.regions = 0

    def _take_apart(self, block: list[ast.stmt], where: Position) -> None:
        fixed = self.locals - self.cells
        taken = {*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars}
        names = (name for number in itertools.count() if (name := f"magi_value{number}") not in taken)
        for index, statement in enumerate(block):
            if self.staying is None and _covers(statement, where.line):
                if (found := operands.lowered(statement, where, fixed, names.__next__)) is not None:
                    block[index : index + 1], self.staying = found
                    return
                for inner, _ in variables.blocks(statement, Exits()):
                    self._take_apart(inner, where)

    def _has_break(self, statement: ast.stmt) -> bool:
        return _covers(statement, self.line) if self.staying is None else self.staying in ast.walk(statement)

    def function(self) -> Any:
        # An annotation makes a name local without binding it, so that a region can declare it nonlocal.
        lines = _declarations(self.globals, self.nonlocals)
        lines += [f"{name}: 0" for name in sorted(self.locals - self.parameters)]
        body = [*(_parsed(text, self.node) for text in lines), *self._block(self.body, Exits(), is_outermost=True)]
        arguments = self.node.args
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for argument in ast.iter_child_nodes(arguments):
            argument.annotation = None  # type: ignore[attr-defined]
        return _parsed("def magi_function(): pass", self.node, args=arguments, body=body)

    def _block(self, statements: Sequence[ast.stmt], exits: Exits, is_outermost: bool, is_marked: bool = True) -> Any:
        """With `is_marked` false, the break is not in this block, even if the block begins on its line."""
        runs: list[tuple[bool, list[ast.stmt]]] = []
        for statement in statements:
            stays = self.line == NO_REGIONS or isinstance(statement, variables.SCOPES)
            stays |= is_outermost if self.line == EVERY_STATEMENT else is_marked and self._has_break(statement)
            if stays or not runs or runs[-1][0]:
                runs.append((stays, []))
            runs[-1][1].append(statement)
        made: list[ast.stmt] = []
        for index, (stays, run) in enumerate(runs):
            later = [statement for _, rest in runs[index + 1 :] for statement in rest]
            after = exits._replace(after=variables.live_before(later, exits))
            made += [self._in_python(run[0], after)] if stays else self._region(run, after)
        return made

    def _in_python(self, statement: ast.stmt, exits: Exits) -> Any:
        if not (blocks := variables.blocks(statement, exits)):
            return _Hooker().visit(statement)
        header = variables.header(statement)
        is_inside = self.line != statement.lineno and not any(_covers(part, self.line) for part in header)
        is_inside |= self.staying is not None
        contents = [self._block(block, after, False, is_inside) for block, after in blocks]
        for block, _ in blocks:
            block.clear()
        _Hooker().visit(statement)
        for (block, _), content in zip(blocks, contents, strict=True):
            block += content
        return statement

    def _region(self, run: list[ast.stmt], exits: Exits) -> list[ast.stmt]:
        if not any(isinstance(node, _WORK) for node in variables.own_nodes(*run)):
            return run
        written, jumps = variables.bound(*run), _jumps(run)
        # What a handler reads must be written at once, since the region may never return.
        shared = written & (self.cells | self.nonlocals | (exits.on_raise & self.locals))
        passed = self.locals - self.cells - shared
        outputs = {
            kind: sorted(written & passed & live)
            for kind, live in ((None, exits.after), (ast.Break, exits.on_break), (ast.Continue, exits.on_continue))
        }
        inputs = sorted(passed & variables.live_before(run, Exits(*map(frozenset, outputs.values()))))
        first, last, self.regions = run[0], run[-1], self.regions + 1
        name = f"{REGION}{self.regions}"
        call = f"{_HOOK!r}.__call__({name})({', '.join(inputs)})"
        kinds = list(dict.fromkeys(type(jump) for jump in jumps))
        if kinds == [ast.Return] and isinstance(last, ast.Return):
            calling = [f"return {call}"]
        elif not kinds:
            run = [*run, _parsed(f"return {_tuple(outputs[None])}", last)]
            calling = [f"{_tuple(outputs[None])} = {call}"]
        else:
            run = [*map(_Jumps(jumps, outputs).visit, run), _parsed(f"return '', {_tuple(outputs[None])}", last)]
            calling = [f"magi_jump, magi_values = {call}", *(_after_jump(kind, outputs) for kind in kinds)]
            calling += [f"{_tuple(outputs[None])} = magi_values", "del magi_values"]
        declared = [_parsed(text, first) for text in _declarations(self.globals, shared)]
        return [_definition(name, inputs, [*declared, *run], first), *(_parsed(text, first) for text in calling)]


def _after_jump(kind: type, outputs: dict[Any, list[str]]) -> str:
    """What the caller of a region does if the region left by `return`, `break` or `continue`."""
    word = kind.__name__.lower()
    action = "return magi_values" if kind is ast.Return else f"{_tuple(outputs[kind])} = magi_values; {word}"
    return f"if magi_jump == {word!r}: {action}"


def _jumps(nodes: Sequence[ast.AST], is_in_loop: bool = False) -> list[ast.AST]:
    """The statements among these that take control out of them."""
    found: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not is_in_loop):
            found.append(node)
        elif isinstance(node, ast.For | ast.While):
            found += _jumps(node.body, True) + _jumps(node.orelse, is_in_loop)
        elif not isinstance(node, (*variables.SCOPES, ast.expr)):
            found += _jumps(list(ast.iter_child_nodes(node)), is_in_loop)
    return found


class _Jumps(ast.NodeTransformer):
    """Turns each jump out of a region into a return of the jump's name and values."""

    def __init__(self, jumps: Sequence[ast.AST], outputs: dict[Any, list[str]]) -> None:
        self.jumps, self.outputs = jumps, outputs

    def visit(self, node: Any) -> Any:
        if node not in self.jumps:
            return self.generic_visit(node)
        values = "None" if isinstance(node, ast.Return) else _tuple(self.outputs[type(node)])
        made = _parsed(f"return {type(node).__name__.lower()!r}, {values}", node)
        made.value.elts[1] = getattr(node, "value", None) or made.value.elts[1]
        return made


class _OwnScope(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        return node if isinstance(node, variables.SCOPES) else super().visit(node)


class _Hooker(_OwnScope):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        hooked = _parsed(f"{_HOOK!r}.__call__(0)", node.func).value
        hooked.args, node.func = [node.func], hooked
        return node


class _Normaliser(_OwnScope):
    """Takes out what would mean something else inside a region."""

    def __init__(self, code: types.CodeType) -> None:
        self.code = code

    def visit_Global(self, node: ast.stmt) -> Any:
        return _parsed("pass", node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        self.generic_visit(node)
        if node.value is None and isinstance(node.target, ast.Name):  # it binds nothing, but makes the name a local
            return _parsed(f"if False: {node.target.id} = None", node)
        return node if node.value is None else _parsed("_ = 0", node, targets=[node.target], value=node.value)

    def visit_Return(self, node: Any) -> Any:
        """A conditional expression becomes a statement, so that its branches can be regions."""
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
            return _parsed(f"super(__class__, {self.code.co_varnames[0]})", node).value
        return self.generic_visit(node)


def _sees_locals(body: Sequence[ast.stmt]) -> bool:
    """Whether it may look at its own frame, where a region would change what it finds."""
    calls = (node for node in variables.own_nodes(*body) if isinstance(node, ast.Call))
    names = ((getattr(call.func, "id", None) or getattr(call.func, "attr", None), call) for call in calls)
    return any(
        (name in _SEES_LOCALS and (name != "eval" or call.args)) or (name in ("vars", "dir") and not call.args)
        for name, call in names
    )


def _covers(node: Any, line: int) -> bool:
    node = getattr(node, "context_expr", node)
    return bool(node.lineno <= line <= node.end_lineno)


def _declarations(in_module: Names, in_cells: Names) -> list[str]:
    kinds = (("global", in_module), ("nonlocal", in_cells))
    return [f"{word} {', '.join(sorted(names))}" for word, names in kinds if names]


def _tuple(names: Sequence[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def _definition(name: str, parameters: Sequence[str], body: list[ast.stmt], place: Any) -> Any:
    return _parsed(f"def {name}({', '.join(parameters)}): pass", place, body=body)


def _parsed(text: str, place: Any, **fields: Any) -> Any:
    """One statement, on the first line of `place`, with some of its fields replaced."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=place.lineno, end_lineno=place.lineno, col_offset=0, end_col_offset=0)
    vars(statement).update(fields)
    return statement
