"""Having cuBLAS add up products, such as the gradients that q, k and v's projections give their shared input.

Inductor writes each product to a buffer of its own, and every kernel that needs the sum then reads them all. Here the
later ones are accumulated into the first one's buffer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import compile_fx, config, ir
from torch.fx import GraphModule, Node

from magi_compiler._torch import fx, generated, shapes
from magi_compiler._torch.inductor.repairs import rounding
from magi_compiler._torch.names import word_in
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

aten = torch.ops.aten

_IS_LOWERING = word_in("torch._inductor.graph", "_inductor_lowering_function")  # marks a target that lowers itself
_MOST_FACTORS = 8  # all of them are held until the last is ready


@repair(SPEED, "test_backward_adds_up_sibling_products_in_one_buffer")
def products_accumulated() -> Patches:
    def around(passes: Callable[..., None], module: GraphModule, is_inference: bool) -> None:
        """Find the sums while the graph is functional, so that no write can come between a product and its sum.

        The passes need to run each node on fake tensors, so the lowering takes the function's place only after them.
        """
        if not (is_inference or config.cpp_wrapper):
            for node in module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
                _accumulate(node)
        passes(module, is_inference)
        for node in module.graph.nodes:
            if node.target is _sum_of_products:
                node.target = _lowered

    yield Wrap(compile_fx, "post_grad_passes", around)


def _accumulate(total: Node) -> None:
    """Replace the node, if it is a plain sum of products on a GPU that nothing else reads."""
    terms = list(map(_term, total.args))
    if total.kwargs or total.args[0] is total.args[1] or not all(terms) or rounding.must_match_eager(total):
        return
    (first, left), (second, right) = ((term[0], term[-1]) for term in terms)
    factors = (*left.args, *right.args)
    if len(factors) > _MOST_FACTORS or _form(first) != _form(second) or _form(left) != _form(right):
        return
    graph = total.graph
    with graph.inserting_before(total):
        summed = graph.call_function(_sum_of_products, factors)
    summed.meta.update(left.meta)
    if len(terms[0]) > 1:
        total.target, total.args = aten.reshape.default, (summed, first.args[1])
    else:
        total.replace_all_uses_with(summed)
        graph.erase_node(total)
    for node in (*terms[0], *terms[1]):
        graph.erase_node(node)


def _term(node: Any) -> list[Node]:
    """The product that the node is, or the node and the product that it reshapes. Empty for any other operand."""
    if not isinstance(node, Node) or len(node.users) > 1:
        return []
    if node.target is aten.reshape.default:
        return [node, *product] if len(product := _term(node.args[0])) == 1 else []
    is_product = node.target in (aten.mm.default, _sum_of_products)
    return [node] if is_product and (value := node.meta[fx.VALUE]).is_cuda and value.is_floating_point() else []


def _form(node: Node) -> tuple[Any, ...]:
    value = node.meta[fx.VALUE]
    return value.dtype, list(map(shapes.expression, value.shape))


def _sum_of_products(*factors: Any) -> Any:
    return sum(map(torch.mm, factors[::2], factors[1::2]))


def _lowered(*factors: Any) -> Any:
    """Inductor's IR for `_sum_of_products`."""
    from torch._inductor.kernel import mm  # noqa: F401 (it registers the library kernels as it is imported)

    inputs = [ir.ExternKernel.require_stride1(ir.ExternKernel.realize_input(each)) for each in factors]
    left, right = factors[:2]
    layout = ir.FixedLayout(left.get_device(), left.get_dtype(), [left.get_size()[0], right.get_size()[1]])
    return ir.TensorBox.create(_SumOfProducts(layout, inputs, python_kernel_name=f"{generated.EXTERNS}.mm"))


setattr(_lowered, _IS_LOWERING, True)


class _SumOfProducts(ir.ExternKernelOut):
    def codegen(self, wrapper: Any) -> None:
        out, (left, right, *others) = self.codegen_reference(), self.codegen_args()
        wrapper.writeline(f"{generated.EXTERNS}.mm({left}, {right}, out={out})")
        for left, right in zip(others[::2], others[1::2], strict=True):
            wrapper.writeline(f"{generated.EXTERNS}.addmm({out}, {left}, {right}, out={out})")
