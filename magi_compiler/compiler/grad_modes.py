"""Letting one program serve both `no_grad` and `inference_mode`.

Tracing and compiling run outside inference mode, and code that asks about it is a graph break. So the two modes give
the same graph, and the same program unless that graph turns autograd back on, which only `no_grad` allows.
"""

from typing import Any

from magi_compiler._torch import fx
from magi_compiler._torch.dynamo import capturing
from magi_compiler.graph import nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.contexts import is_inference_mode


def required_state(traced: dict[str, Any], graph: Analysis) -> dict[str, Any]:
    """The state of torch that a program requires, given that of its trace. A None entry accepts any value."""
    if traced["grad mode"] or capturing.sees_inference_mode() or _may_use_autograd(graph):
        return traced
    return {**traced, "inference mode": None}


def _may_use_autograd(graph: Analysis) -> bool:
    leaves_inference_mode = any(is_inference_mode(enter) and enter.args != (True,) for enter in graph.contexts.exits)
    has_forward_ad = any(node.op == "call_function" and nodes.name_of(node) in fx.DUAL_LEVEL for node in graph.order)
    return graph.toggles_grad or leaves_inference_mode or has_forward_ad
