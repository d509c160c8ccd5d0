"""Making Inductor's `call` for one GPU into code that runs on any like it, without Inductor."""

import ast

from magi_compiler._torch import cuda_launch

DEVICE_INDEX = "device_index"
REALIGNED = "realigned"
PROVIDED = (DEVICE_INDEX, cuda_launch.ALLOCATES, cuda_launch.GETS_STREAM)


class _ForAnyDevice(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee, index = ast.unparse(node.func), ast.Name(DEVICE_INDEX, ast.Load())
        if callee in (*cuda_launch.SELECTS_DEVICE, cuda_launch.GETS_STREAM):
            node.args = [index]
        match node:
            case ast.Call(ast.Name("device"), [], [ast.keyword("type", ast.Constant("cuda")), ast.keyword() as last]):
                last.value = index
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        """Drop Inductor's copies of misaligned inputs, which `alignment_check` replaces."""
        is_aligning = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == cuda_launch.ALIGNS
        return None if is_aligning else self.generic_visit(node)


def for_any_device(body: list[ast.stmt]) -> list[ast.stmt] | None:
    """Replace the device index with a variable. None if the code selects a device or a stream in another way."""
    module = _ForAnyDevice().visit(ast.Module(body, []))
    for node in ast.walk(module):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.startswith("cuda:"):
            return None
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch.cuda":
            if ast.unparse(node) not in cuda_launch.SELECTS_DEVICE:
                return None
    return list(module.body)


def alignment_check(positions: list[int]) -> list[str]:
    """The function's first lines, which divert the call if one of these GPU inputs is misaligned."""
    addresses = " | ".join(f"args[{position}].data_ptr()" for position in positions)
    return [f"if ({addresses}) % {cuda_launch.ALIGNMENT}:", f"    return {REALIGNED}(args)"] if positions else []
