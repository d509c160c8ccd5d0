"""What share of a model's floating-point operations runs compiled.

A profiler sees each op that runs outside the ranges round the pieces, whether in the glue or in Python after a graph
break. Those are set against all the ops of an eager call, so it does not matter that fused kernels are opaque.
"""

import math
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler import profile

from architectures.outputs import seed_all


def compiled_share(compiled: nn.Module, eager: nn.Module, inputs: dict[str, Any]) -> float | None:
    """For one forward call. None if eager does nothing that is counted."""
    total = _outside_pieces(eager, inputs)
    return max(1 - _outside_pieces(compiled, inputs) / total, 0.0) if total else None


def _outside_pieces(model: nn.Module, inputs: dict[str, Any]) -> float:
    seed_all()
    with torch.set_grad_enabled(model.training), profile(with_flops=True, record_shapes=True) as profiler:
        model(**inputs)
    return sum(_count(event) for event in profiler.function_events if event.cpu_parent is None)


def _count(event: Any) -> float:
    if event.name.startswith("piece "):
        return 0
    return _own_flops(event) or sum(map(_count, event.cpu_children))


def _own_flops(event: Any) -> float:
    """The profiler has formulas for matrix products, 2-D convolutions, sums and products, but not for these."""
    shapes = event.input_shapes
    if event.name == "aten::scaled_dot_product_attention":
        query, key, value = shapes[:3]
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if event.name == "aten::convolution":
        (batch, _, *extent), weight = shapes[:2]
        stride, is_transposed = event.concrete_inputs[3], event.concrete_inputs[6]
        return 2 * batch * math.prod(extent) * math.prod(weight) / (1 if is_transposed else math.prod(stride))
    if event.name == "aten::mkldnn_rnn_layer":
        return 2 * math.prod(shapes[0][:-1]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    return event.flops or 0
