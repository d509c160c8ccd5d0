"""The pass that turns each convolution and its epilogue into a call site, whose kernel is autotuned."""

from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import TO_FIRST, TO_LAST, ConvolutionCall
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.kernels.operations import ConvolutionOptions
from magi_compiler.passes import manager
from magi_compiler.passes.convolution_epilogue import Epilogue, epilogue_of
from magi_compiler.passes.site_ops import site_op


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    for node in list(filter(convolutions.is_convolution, graph.nodes)):
        if (call := convolutions.supported_convolution(node)) is not None:
            _replace(graph, call, epilogue_of(node), config)
    drop_round_trips(graph)


def _replace(graph: Graph, call: ConvolutionCall, epilogue: Epilogue, config: CompileConfig) -> None:
    options = ConvolutionOptions(
        call.stride, call.padding, call.dilation, epilogue.epsilon, epilogue.activation, config.pass_config.winograd
    )
    with graph.inserting_before(epilogue.nodes[-1]):
        x, residual = (
            each and convolutions.channels_to_last(graph, each, value_of(each)) for each in (call.x, epilogue.residual)
        )
        operands = (x, call.weight, call.bias, *epilogue.statistics, residual)
        result = convolutions.add_pure(graph, site_op("fused_convolution"), *operands, options.to_text())
        replace_nodes(graph, epilogue, result)


def replace_nodes(graph: Graph, epilogue: Epilogue, result: Node) -> None:
    """Replace the epilogue's nodes with a call site's channels-last `result`, converted back to eager's layout."""
    value = epilogue.value
    image = convolutions.channels_to_first(graph, result, value_of(value), convolutions.channels_dim(value))
    value.replace_all_uses_with(image)
    for node in reversed(epilogue.nodes):
        graph.erase_node(node)


def drop_round_trips(graph: Graph) -> None:
    """Remove copies from channels-last to eager's layout and straight back, unless the image between is written to."""
    written = {storage for node in graph.nodes for storage in effects_of(node).written}
    for node in [node for node in graph.nodes if node.meta.get(TO_LAST)]:
        image = _moved_from(node)
        if image.meta.get(TO_FIRST) and written.isdisjoint(storages_of(image)):
            node.replace_all_uses_with(_moved_from(image))
            graph.erase_node(node)


def _moved_from(copy: Node) -> Node:
    """The tensor `x` behind a change of layout, which has the form `x.permute(...)` followed by a copy."""
    return copy.all_input_nodes[0].all_input_nodes[0]
