"""Keeping the rules of an `autograd.Function` under `create_graph=True` and under `torch.func` transforms.

Dynamo traces its backward with autograd off, and writes that switch into the graph, so second derivatives would lack
its share. The switch is taken out. Where the trace may have depended on it, differentiating the results is an error.
"""

import functools
from typing import Any

import torch
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import AutogradFunctionVariable, GradModeVariable, builder
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch.fx import Graph, Node

from magi_compiler._torch import first_order, fx, state
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.repairs import notes
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Switch, Wrap, repair


def _without_the_switch(grad_mode_uses: Switch, original: Any, function: Any, frame: Any, *args: Any) -> Any:
    """Trace the backward, and erase Dynamo's grad mode switch unless the backward sets the mode or applies a Function.

    With autograd off, Dynamo records no `no_grad` block, and only the forward of another Function.
    """
    uses: list[Any] = []

    def counted(method: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.output.current_tx is not frame:  # it is the backward's code, and not Dynamo's own switch
            uses.append(variable)
        return method(variable, *args, **kwargs)

    with grad_mode_uses.set_to(counted):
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


def _keep_custom_rules(original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Under a `torch.func` transform or forward-mode AD, put the call of an `autograd.Function` itself in the graph.

    Dynamo would trace only its `forward`, and so lose its own `backward`, `jvp` and `vmap`.
    """
    if not state.is_transforming():
        return original(function, frame, args, kwargs)
    kind = function.fn_cls
    notes.compiled_in_untraced(function)

    def apply(*args: Any, **kwargs: Any) -> Any:
        return kind.apply(*args, **kwargs)

    call = frame.output.create_proxy("call_function", apply, *proxy_args_kwargs(args, kwargs))
    return builder.wrap_fx_proxy(frame, call)


@repair(WRONG_RESULT, "test_a_functions_own_rules_hold_under_a_transform[eager]")
def rules_under_transforms() -> Patches:
    yield Wrap(AutogradFunctionVariable, "call_apply", _keep_custom_rules)


@repair(WRONG_RESULT, "test_a_traced_backward_can_be_differentiated[eager]")
def second_derivatives() -> Patches:
    uses = Switch()
    yield Wrap(GradModeVariable, "__init__", uses)
    yield Wrap(AutogradFunctionVariable, "call_apply", uses)
    yield Wrap(AutogradFunctionApplyVariable, "trace_backward_graph", functools.partial(_without_the_switch, uses))
    yield Wrap(AutogradFunctionApplyVariable, "handle_saved_tensors_wiring", _refusing_second_derivatives)
