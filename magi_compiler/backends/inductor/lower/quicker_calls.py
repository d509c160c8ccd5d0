"""Rewriting the library calls in Inductor's `call` for a GPU into equivalent ones that take less host time."""

import ast
import itertools

from magi_compiler._torch import cuda_launch, generated

KEPT_VIEW = "kept_view"


class _Quicker(ast.NodeTransformer):
    def __init__(self, inputs: set[str]) -> None:
        self._inputs, self._numbers = inputs, itertools.count()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = ast.unparse(node.func)
        if callee in cuda_launch.ATTENTION_BINDINGS:
            node.func = ast.Attribute(ast.Name("torch", ast.Load()), cuda_launch.ATTENTION_BINDINGS[callee], ast.Load())
        elif callee.startswith(f"{generated.EXTERNS}."):
            node.args = list(map(self._operand, node.args))
            node.keywords = [each for each in node.keywords if ast.unparse(each) not in ("alpha=1", "beta=1")]
        return node

    def _operand(self, node: ast.expr) -> ast.expr:
        """Cache a constant-layout view of an input, such as a transposed weight, which depends only on an address."""
        match node:
            case ast.Call(ast.Name(generated.REINTERPRETS), [ast.Name(name) as base, *layout]) if name in self._inputs:
                if not any(isinstance(each, ast.Name) for part in layout for each in ast.walk(part)):
                    number = ast.Constant(next(self._numbers))
                    return ast.Call(ast.Name(KEPT_VIEW, ast.Load()), [number, base, *layout], [])
        return node


def rewrite(body: list[ast.stmt], inputs: set[str]) -> None:
    _Quicker(inputs).visit(ast.Module(body, []))
