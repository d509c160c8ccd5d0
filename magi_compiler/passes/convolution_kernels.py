"""The pass that turns each convolution and its epilogue into a call site, whose kernel is autotuned."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import TO_FIRST, TO_LAST, ConvolutionCall, add_pure
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.nodes import sizes_of, value_of
from magi_compiler.kernels.operations import ConvolutionOptions
from magi_compiler.passes import convolution_prologue as prologue
from magi_compiler.passes import manager
from magi_compiler.passes.convolution_epilogue import Epilogue, epilogue_of
from magi_compiler.passes.site_ops import site_op

ADDS_BIAS = "magi_adds_bias"  # in the meta of the sum of a channels-last convolution and its bias


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    with tidying(graph):
        for node in list(filter(convolutions.is_convolution, graph.nodes)):
            if (call := convolutions.supported_convolution(node)) is None:
                continue
            if value_of(node).is_cuda:
                _replace_on_gpu(graph, call, node)
            else:
                _replace(graph, call, epilogue_of(node), config)


def _replace(graph: Graph, call: ConvolutionCall, epilogue: Epilogue, config: CompileConfig) -> None:
    if call.output_padding:  # transposed, so that zeros around x would lengthen the result
        image, widths = call.x, [(0, 0)] * len(call.padding)
    else:
        image, widths = prologue.unpadded(call.x, epilogue.nodes[-1])
    like, mean = value_of(epilogue.value), epilogue.statistics[0]
    options = ConvolutionOptions(
        call.stride,
        call.padding,
        call.dilation,
        epilogue.epsilon,
        epilogue.activation,
        allows_winograd=config.pass_config.winograd,
        margins=widths if any(map(any, widths)) else (),  # a library skips padding, and 0 * inf must be NaN
        has_wide_statistics=mean is not None and value_of(mean).dtype != like.dtype,
        output_padding=call.output_padding,
    )

    def cast(node: Node | None) -> Node | None:
        """The operand in the result's dtype, as autocast gives it."""
        return node if node is None or value_of(node).dtype == like.dtype else add_pure(graph, "to", node, like.dtype)

    with graph.inserting_before(epilogue.nodes[-1]):
        x, residual = (
            each and convolutions.channels_to_last(graph, each, like.dim()) for each in (cast(image), epilogue.residual)
        )
        weight = cast(call.weight)
        if call.output_padding and sizes_of(call.weight)[1] == sizes_of(epilogue.value)[1]:  # it has one group
            weight = add_pure(graph, "transpose", weight, 0, 1)
        operands = (x, weight, cast(call.bias), *epilogue.statistics, residual)
        replace_nodes(graph, epilogue, add_pure(graph, site_op("fused_convolution"), *operands, options.to_text()))


def _replace_on_gpu(graph: Graph, call: ConvolutionCall, node: Node) -> None:
    """Leave the bias and the epilogue to Inductor, which fuses them with what follows. ATen would take a pass each."""
    with graph.inserting_before(node):
        call = prologue.with_padding_folded(graph, call, node)
        weight, bias = (each and add_pure(graph, "to", each, value_of(node).dtype) for each in (call.weight, call.bias))
        options = ConvolutionOptions(call.stride, call.padding, call.dilation).to_text()
        result = add_pure(graph, site_op("fused_convolution"), call.x, weight, *[None] * 6, options)
        if bias is not None:
            result = add_pure(graph, "add", result, bias)
            result.meta[ADDS_BIAS] = True
        replace_nodes(graph, Epilogue([node], node), result)


def replace_nodes(graph: Graph, epilogue: Epilogue, result: Node) -> None:
    """Replace the epilogue's nodes with a call site's channels-last `result`, converted back to eager's layout."""
    value = epilogue.value
    image = convolutions.channels_to_first(graph, result, value_of(value))
    value.replace_all_uses_with(image)
    for node in reversed(epilogue.nodes):
        graph.erase_node(node)


@contextmanager
def tidying(graph: Graph) -> Iterator[None]:
    """Afterwards, drop needless changes of layout and the nodes that lost their users. Both are slow to trace."""
    unused = {node for node in graph.nodes if not node.users}
    yield
    _drop_round_trips(graph)
    for node in reversed(graph.nodes):
        is_call = node.op in ("call_function", "call_method") and effects_of(node).is_pure
        if is_call and not (node.users or node in unused):
            graph.erase_node(node)


def _drop_round_trips(graph: Graph) -> None:
    """Remove copies from channels-last to eager's layout and straight back, unless the image between is written to."""
    written = {storage for node in graph.nodes for storage in effects_of(node).written}
    for node in [node for node in graph.nodes if node.meta.get(TO_LAST)]:
        image = convolutions.moved_from(node)
        if image.meta.get(TO_FIRST) and written.isdisjoint(storages_of(image)):
            node.replace_all_uses_with(convolutions.moved_from(image))
