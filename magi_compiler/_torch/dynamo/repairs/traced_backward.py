"""Making the traced backward of an `autograd.Function` right under `create_graph=True`.

Dynamo traces it with autograd off, and writes that switch into its graph, so second derivatives would silently lack its
share. The switch is taken out. Where the trace may have depended on it, differentiating the results is an error.
"""

from typing import Any

import torch
from torch._dynamo.variables import AutogradFunctionVariable, GradModeVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch.fx import Graph, Node

from magi_compiler._torch import first_order, fx
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.patches import wrapped


def _without_the_switch(original: Any, function: Any, frame: Any, *args: Any) -> Any:
    """Trace the backward, and erase Dynamo's grad mode switch unless the backward sets the mode or applies a Function.

    With autograd off, Dynamo records no `no_grad` block, and only the forward of another Function.
    """
    uses: list[Any] = []

    def counted(method: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.output.current_tx is not frame:  # it is the backward's code, and not Dynamo's own switch
            uses.append(variable)
        return method(variable, *args, **kwargs)

    with wrapped(GradModeVariable, "__init__", counted), wrapped(AutogradFunctionVariable, "call_apply", counted):
        traced = original(function, frame, *args)
    graph = next(each for each in traced if isinstance(each, Graph))
    if not uses:
        for node in _switches(graph):
            graph.erase_node(node)
    return traced


def _refusing_second_derivatives(original: Any, *args: Any, **kwargs: Any) -> Any:
    forward, backward = original(*args, **kwargs)
    if switches := _switches(backward):
        sources, output = backward.find_nodes(op="placeholder"), backward.output_node()
        with backward.inserting_before(switches[0]):
            creates_graph = backward.call_function(torch.is_grad_enabled)
        for gradient in output.all_input_nodes:
            with backward.inserting_before(output):
                refusing = backward.call_function(first_order.of_traced_backward, (gradient, creates_graph, *sources))
            refusing.meta.update({**gradient.meta, watch.OBSERVED: watch.Observed()})
            output.replace_input_with(gradient, refusing)
    return forward, backward


def _switches(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if getattr(node.target, "__name__", None) == fx.SET_GRAD_ENABLED]


REPAIRS = [
    (AutogradFunctionApplyVariable, "trace_backward_graph", _without_the_switch),
    (AutogradFunctionApplyVariable, "handle_saved_tensors_wiring", _refusing_second_derivatives),
]
