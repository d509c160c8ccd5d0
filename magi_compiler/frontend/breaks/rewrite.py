"""Rewriting a function's code, so that compiled code can take over at any of its statements.

Before each statement, `Frame.run` may run a compiled region, and returns the next one for Python to run. Each call goes
through a hook, in three stages: the hook takes the callee, its result takes the arguments, and what that returns makes
the call. So a callee that runs in Python is called by this very frame. `print(y)`, as statement 4, becomes:

    if magi_next <= 4:
        magi_next = magi_frame.run(4)
        if magi_next == 4:
            magi_hook(print)(y)()

The file and the line numbers stay the function's own.
"""

import ast
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

from magi_compiler.frontend.breaks import operands, syntax, variables
from magi_compiler.frontend.breaks.outline import FunctionOutline, Statement
from magi_compiler.frontend.breaks.regions import JUMPS

Hook = Callable[[Any], Callable[..., Callable[[], Any]]]
HOOK = "magi_hook"  # the variable that holds the hook, which the frame may change
_FIXED_HOOK = "<the hook of magi_compiler>"  # a constant that stands for the hook until the code has been compiled
_AFTER_JUMP = {ast.Return: "return magi_frame.results.pop()", ast.Break: "break", ast.Continue: "continue"}


def with_code(function: types.FunctionType, code: types.CodeType) -> types.FunctionType:
    """A function that runs other code on the original's globals, closure and defaults."""
    closure = function.__closure__
    if code.co_freevars != (names := function.__code__.co_freevars):
        closure = tuple((closure or ())[names.index(name)] for name in code.co_freevars)
    made = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def hollow(function: types.FunctionType) -> types.FunctionType:
    """A copy of the function with empty closure cells and no defaults, so that it keeps no tensor alive."""
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    return types.FunctionType(function.__code__, function.__globals__, None, None, cells)


def hooked(outline: FunctionOutline, hook: Hook) -> types.CodeType:
    """The function's code with each call routed through `hook`, and no other change."""
    body = [_Hooker(f"{_FIXED_HOOK!r}.__call__").visit(each) for each in copy.deepcopy(outline.body)]
    tree = _with_signature(outline, [*_declarations(outline), *body])
    return outline.scope.compiled(tree, constants={_FIXED_HOOK: hook})  # type: ignore[no-any-return]


def binder(outline: FunctionOutline) -> types.CodeType:
    """Code with the function's signature that returns the value of each parameter, as a list."""
    tree = _with_signature(outline, [syntax.parsed(f"return [{', '.join(outline.parameters)}]", outline.node)])
    return outline.scope.compiled(tree)  # type: ignore[no-any-return]


def cell_names(outline: FunctionOutline) -> list[str]:
    """The mangled names of the variables that a frame holds, in the order of a closure over them all."""
    return sorted({HOOK, *outline.scope.code.co_freevars, *map(outline.scope.mangled, outline.locals)})


def with_regions(outline: FunctionOutline, hook: Hook) -> types.CodeType:
    """Rewrite the function to try compiled code at each statement. The new code takes one list, and empties it.

    The list is `binder`'s result, plus a factory that makes the `Frame` from a closure over all the variables.
    """
    # An annotation makes a name local without binding it.
    lines = [f"{name}: 0" for name in sorted({HOOK, *outline.locals})]
    lines += [f"{syntax.tuple_of([*outline.parameters, 'magi_frame'])} = magi_arguments", "magi_arguments.clear()"]
    lines += [f"magi_frame = magi_frame(lambda: {syntax.tuple_of(cell_names(outline))})", "magi_next = 0"]
    opening = [*_declarations(outline), *(syntax.parsed(text, outline.node) for text in lines)]
    rewriter = _StatementRewriter(outline)
    body = rewriter.unwinding(rewriter.block(copy.deepcopy(outline.body)))
    tree = syntax.definition(["magi_arguments"], [*opening, *body], outline.node)
    return outline.scope.compiled(tree, constants={_FIXED_HOOK: hook})  # type: ignore[no-any-return]


def _declarations(outline: FunctionOutline) -> list[ast.stmt]:
    kinds = (("global", outline.globals), ("nonlocal", outline.nonlocals))
    return [each for word, names in kinds for each in syntax.declaration(word, names, outline.node)]


def _with_signature(outline: FunctionOutline, body: list[ast.stmt]) -> Any:
    tree = syntax.definition([], body, outline.node)
    tree.args = arguments = copy.deepcopy(outline.node.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.iter_child_nodes(arguments):
        argument.annotation = None  # type: ignore[attr-defined]
    return tree


class _StatementRewriter:
    """Rewrites a copy of the outline's statements, which it meets in the order of their numbers."""

    def __init__(self, outline: FunctionOutline) -> None:
        self.statements: Iterator[Statement] = iter(outline.statements)
        self.temporaries = sorted(outline.temporaries)

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        last_jumps = {type(jump): index for index, each in enumerate(statements) for jump in variables.jumps([each])}
        made = []
        for index, statement in enumerate(statements):
            number = next(self.statements).number
            lines = [f"magi_next = magi_frame.run({number})", f"if magi_next == {number}: pass"]
            kinds = (kind for kind, last in last_jumps.items() if index <= last)
            lines += [f"elif magi_next == {JUMPS[kind]}: {_AFTER_JUMP[kind]}" for kind in kinds]
            asking = syntax.parsed("\n ".join([f"if magi_next <= {number}:", *lines]), statement)
            asking.body[1].body = [self._in_python(statement)]
            made.append(asking)
        return made

    def unwinding(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """Clear the temporaries if the block raises, as Python drops a statement's operands before handlers run."""
        if not any(map(operands.is_temporary, variables.own_nodes(*block))):
            return block
        text = f"try: pass\nexcept:\n {' = '.join(self.temporaries)} = None\n raise"
        return [syntax.parsed(text, block[0], body=block)]

    def _in_python(self, statement: Any) -> Any:
        blocks = variables.bodies(statement)
        contents = [self.block(block) for block in blocks]
        if isinstance(statement, ast.For | ast.While):
            contents[0].insert(0, syntax.parsed("magi_next = 0", statement))
        elif isinstance(statement, (ast.With, *variables.TRIES)):
            contents = list(map(self.unwinding, contents))
        for block in blocks:
            block.clear()
        # The test of a `while` also runs after the loop's body, whose last region may have changed the variable.
        hook = f"{_FIXED_HOOK!r}.__call__" if isinstance(statement, ast.While) else HOOK
        statement = _Hooker(hook).visit(statement)
        for block, content in zip(blocks, contents, strict=True):
            block += content
        return statement


class _Hooker(syntax.OwnScope):
    def __init__(self, hook: str) -> None:
        self.hook = hook

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        hooked = syntax.parsed(f"{self.hook}(0)", node.func).value
        hooked.args, node.func = [node.func], hooked
        return ast.copy_location(ast.Call(node, [], []), self._place_of(node))

    def _place_of(self, call: Any) -> Any:
        """The node that gives a call its position. Python reports a method call on the line of the method's name."""
        callee = operands.as_written(call.func.args[0])
        if isinstance(callee, ast.Attribute) and callee.end_lineno != call.lineno:
            line = callee.end_lineno or call.lineno
            return ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
        return call

    def visit_Name(self, node: ast.Name) -> Any:
        """Clear a temporary as it is read, so that its value lives no longer than in the original function."""
        if not (operands.is_temporary(node) and isinstance(node.ctx, ast.Load)):
            return node
        taken = syntax.parsed(f"({node.id}, {node.id} := None)[0]", node).value
        taken.hoisted = operands.as_written(node)
        return taken
