"""Keeping as Python those statements of Inductor's wrapper that are neither an allocation nor a kernel's call.

Each becomes a format string, with a slot for each operand and result.
"""

import ast
import builtins
from collections.abc import Callable, Collection

from magi_compiler._torch import cuda_launch, generated
from magi_compiler.backends.inductor.lower.statements import Unplannable, callee_of, checked_name
from magi_compiler.backends.inductor.printer import DEVICE_INDEX
from magi_compiler.runtime.plan import Value

# `ast.unparse` escapes control characters in strings, so these two can only be the ends of a slot.
_OPEN, _CLOSE = "\1", "\2"
_TO_FORMAT = str.maketrans({"{": "{{", "}": "}}", _OPEN: "{", _CLOSE: "}"})


class PythonStep(ast.NodeTransformer):
    """Collects a statement that stays Python, and those after it that only unpack or check its result.

    Args:
        describe: gives the plan's value for a name or a view, or None if it has none.
        provided: the names that will be in scope besides `generated.WRAPPER_NAMES`. It is None if the code will run
            with all the globals of Inductor's wrapper.
    """

    def __init__(
        self, first: ast.stmt, describe: Callable[[ast.expr], Value | None], provided: Collection[str] | None
    ) -> None:
        self._describe, self._provided = describe, provided
        self.callee = callee_of(first) or ast.unparse(first).partition("\n")[0]
        self.operands: list[Value] = []
        self.results: list[str] = []
        self._lines: list[str] = []
        self.add(first)

    @property
    def code(self) -> str:
        return "\n".join(self._lines).translate(_TO_FORMAT)

    def is_continued_by(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(_, ast.Name(name) | ast.Subscript(ast.Name(name))):
                return name in self.results
        return checked_name(statement) is not None

    def add(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name() as target] | [ast.Tuple([ast.Name(), *_]) as target]):
                statement.value = self.visit(statement.value)
                for name in (each for each in ast.walk(target) if isinstance(each, ast.Name)):
                    name.id = _slot(1, self.results, name.id)
            case ast.Assign() | ast.Expr() | ast.Assert() | ast.If():
                self.visit(statement)
            case _:
                raise Unplannable(f"its generated code has a `{type(statement).__name__.lower()}` statement")
        self._lines.append(ast.unparse(statement))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            raise Unplannable("its generated code has control flow")
        if node.id in self.results:
            return ast.Name(_slot(1, self.results, node.id))
        if (value := self._describe(node)) is not None:
            return ast.Name(_slot(0, self.operands, value))
        scopes = (self._provided or (), generated.WRAPPER_NAMES, vars(builtins))
        self._require(node.id, any(node.id in each for each in scopes))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name(generated.REINTERPRETS)) if (view := self._describe(node)) is not None:
                return ast.Name(_slot(0, self.operands, view))
            case ast.Call(ast.Name("device"), [], [ast.keyword("type", ast.Constant("cuda")), ast.keyword() as index]):
                index.value = ast.Name(DEVICE_INDEX, ast.Load())
            case ast.Call(callee) if binding := cuda_launch.ATTENTION_BINDINGS.get(ast.unparse(callee)):
                node.func = ast.Attribute(ast.Name("torch", ast.Load()), binding, ast.Load())
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        path = ast.unparse(node)
        is_missing = path == f"{generated.EXTERNS}.{node.attr}" and not hasattr(generated.EXTERN_KERNELS, node.attr)
        self._require(path, not (is_missing or path.startswith((*generated.NEEDS_INDUCTOR, "torch.cuda."))))
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        self._require(repr(node.value), not str(node.value).startswith("cuda:"))  # the plan must suit any GPU
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        raise Unplannable("its generated code has control flow")

    def _require(self, name: str, is_available: bool) -> None:
        if not is_available and (self._provided is not None or name in ("args", "self")):
            raise Unplannable(f"its generated code uses {name}")


def _slot(side: int, items: list, item: object) -> str:
    """The slot of an operand (side 0) or a result (side 1), which is added to `items` if it is new."""
    if item not in items:
        items.append(item)
    return f"{_OPEN}{side}[{items.index(item)}]{_CLOSE}"
