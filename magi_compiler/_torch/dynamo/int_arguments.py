"""Keeping an int dynamic when it is passed to an op whose schema says `int` rather than `SymInt`.

The dispatcher takes such an int by its value, which pins it, so a layer's index would cost a trace for each layer.
The trace needs only the op's fake kernel, which can take the symbol, and whatever that kernel assumes is guarded. The
op then has to run between pieces, since a backend would pin the int again. This can go when the dispatcher hands
symbols to fake kernels whatever the schema says.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.utils._pytree import tree_any_only, tree_map_only

from magi_compiler._torch import library, shapes
from magi_compiler._torch.dynamo.symbolic_index import SelectingSymbols
from magi_compiler._torch.undo import assigned

_LEFT_DYNAMIC = "magi_int_left_dynamic"  # the key in a node's meta


def was_left_dynamic(node: Node) -> bool:
    return _LEFT_DYNAMIC in node.meta


def run_node(original: Callable[..., Any], tracer: Any, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
    """Wrap Dynamo's `run_node`, which runs a node on fake tensors, so that an op's fake kernel gets symbolic ints."""
    op = _overload(node.target)
    symbolic = {} if op is None else _symbolic_ints(op, args, kwargs)
    if op is not None and symbolic and _only_the_fake_kernel_runs(op, (args, kwargs)):
        examples = tree_map_only(torch.SymInt, shapes.guess, symbolic)
        dispatch = tracer.fake_mode.dispatch

        def with_symbols(called: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal symbolic
            if called is not op or not symbolic:  # a fake kernel may call its own op, with other arguments
                return dispatch(called, types, args, kwargs)
            args, kwargs = _replacing(op, args, kwargs or {}, symbolic)
            symbolic = {}
            with SelectingSymbols():
                return dispatch(called, types, args, kwargs)

        # A fake kernel may be unable to take a symbol, as one that looks it up in a dict is. It then gets the value.
        with suppress(Exception), assigned(tracer.fake_mode, "dispatch", with_symbols):
            result = original(tracer, node, *_replacing(op, args, kwargs, examples), *rest)
            if not symbolic:
                node.meta[_LEFT_DYNAMIC] = True
                return result
    return original(tracer, node, args, kwargs, *rest)


def _overload(target: Any) -> OpOverload | None:
    """The op that a node calls, unless it is one of torch's own or the choice of overload is open."""
    if isinstance(target, OpOverloadPacket) and len(names := target.overloads()) == 1:
        target = getattr(target, names[0])
    return target if isinstance(target, OpOverload) and not library.is_builtin_op(target) else None


def _symbolic_ints(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the dispatcher would pin, by name."""
    kinds = {each.name: each.real_type for each in op._schema.arguments}
    given = {**dict(zip(kinds, args, strict=False)), **kwargs}
    return {
        name: value
        for name, value in given.items()
        if name in kinds and _holds_ints(kinds[name]) and tree_any_only(torch.SymInt, lambda _: True, value)
    }


def _holds_ints(kind: Any) -> bool:
    return kind.kind() == "IntType" or any(map(_holds_ints, kind.containedTypes()))


def _only_the_fake_kernel_runs(op: OpOverload, arguments: Any) -> bool:
    """Whether tracing runs only the op's fake kernel. Other code would see the example values, with no guard."""
    needs_grad = torch.is_grad_enabled() and tree_any_only(torch.Tensor, lambda each: each.requires_grad, arguments)
    return not library.has_hidden_parts(library.qualified_name(op), needs_grad)


def _replacing(op: OpOverload, args: Any, kwargs: dict[str, Any], values: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments with `values` put in. The dispatcher leaves out those that equal their defaults."""
    names = [each.name for each in op._schema.arguments][: len(args)]
    by_keyword = {name: value for name, value in values.items() if name not in names}
    return tuple(values.get(name, value) for name, value in zip(names, args, strict=True)), {**kwargs, **by_keyword}
