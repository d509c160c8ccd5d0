"""Floats that change between calls and become an op's parameter, such as a dropout rate.

Most ops take such a parameter by its value, which pins it, so each new value would be traced again. Where the value
cannot change the result's shape, the trace needs only an example, and the op gets the real one at run time. This can go
when ops take symbolic floats.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._library import simple_registry
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from magi_compiler._torch import shapes

_FAILED = object()
_FUNCTIONS = ("torch", "torch.nn.functional", "torch._C._nn")
# Neither a schema nor a tag says whether a float decides a shape, as those of `arange` and `interpolate` do. These
# functions are documented to have none that does.
_NAMES = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "rrelu", "bernoulli"),
    *("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm", "local_response_norm", "normalize"),
    *("scaled_dot_product_attention", "pad", "cross_entropy", "cosine_similarity", "pairwise_distance", "cdist"),
    *("quantile", "nanquantile", "normal", "renorm", "logit", "isclose", "triplet_margin_loss", "gumbel_softmax"),
)
_HOMES = (torch, functional, torch._C._nn)
_SHAPE_KEEPING = {id(getattr(home, name)) for home in _HOMES for name in _NAMES if hasattr(home, name)}
_SHAPE_KEEPING_METHODS = ("quantile", "nanquantile", "bernoulli", "bernoulli_", "normal_", "uniform_", "exponential_")


def run_with_examples(
    target: Any, args: Any, kwargs: Any, run: Callable[[Any, Any], Any], is_elementwise: Callable[[], bool]
) -> Any:
    """Call `run(args, kwargs)`, with example values for symbolic floats where that gives a result of the same kind.

    `is_elementwise` is asked about the ops of the latest run.
    """
    changing = [each for each in tree_leaves((args, kwargs)) if _is_changing(each)]
    if not changing:
        return run(args, kwargs)
    examples = tree_map(lambda each: each.node.hint if _is_changing(each) else each, (args, kwargs))
    if id(target) in _SHAPE_KEEPING or (isinstance(target, str) and target in _SHAPE_KEEPING_METHODS):
        for each in changing:  # at these rates dropout returns its input or uses no random numbers, so they are guarded
            bool(each == 0), bool(each == 1)
        if not _has_values(result := run(*examples)):
            return result
    elif (fake_function := _fake_function(target)) is not None:
        symbolic = fake_function(*args, **kwargs)  # which guards whatever it asks of the floats
        if symbolic is not _FAILED and _sizes(result := run(*examples)) == _sizes(symbolic):
            return result
    elif getattr(target, "__module__", "") in _FUNCTIONS:
        if not _has_values(result := run(*examples)) and is_elementwise():
            return result
    return run(args, kwargs)


def _is_changing(value: Any) -> bool:
    return isinstance(value, torch.SymFloat) and value.node.hint is not None


def _has_values(result: Any) -> bool:
    """Whether a fake tensor carries values, which would be those of the example."""
    return any(getattr(each, "constant", None) is not None for each in tree_leaves(result))


def _sizes(result: Any) -> list[Any]:
    return [
        list(map(shapes.expression, each.shape)) if isinstance(each, torch.Tensor) else repr(each)
        for each in tree_leaves(result)
    ]


def _fake_function(target: Any) -> Callable[..., Any] | None:
    """A custom op's fake kernel, wrapped to return `_FAILED` if it raises. None for any other target."""
    op = target.default if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"] else target
    if not isinstance(op, OpOverload) or (kernel := simple_registry.singleton.find(op.name()).fake_impl.kernel) is None:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except Exception:  # it may need a real float, or the context in which a size that depends on data is made
            return _FAILED

    return call
