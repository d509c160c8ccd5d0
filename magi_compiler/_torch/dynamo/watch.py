"""Learning what each node of Dynamo's graph does, by watching it run on fake tensors.

A node calls a Python function such as `F.dropout`, whose name and arguments say little. Underneath, it dispatches ops
whose schemas and tags say what they write and whether they draw random numbers.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import utils as dynamo_utils
from torch._ops import OpOverload
from torch.fx import Node

from magi_compiler._torch import overlap, shapes
from magi_compiler._torch.dynamo import eager_layouts, floats, int_arguments
from magi_compiler._torch.fake_repairs import fakes_repaired
from magi_compiler._torch.patches import HOOK, Patches, Wrap, repair
from magi_compiler._torch.undo import assigned
from magi_compiler.containers import tensors_in

OBSERVED = "magi_observed"  # the key in a node's meta


@dataclass
class Observed:
    """The ops that one node dispatched when it ran on fake tensors, and their side effects."""

    ops: list[Any] = field(default_factory=list)  # the ops that it dispatched, in order
    written: set[int | None] = field(default_factory=set)  # the ids of the storages that they write to
    random_ops: list[Any] = field(default_factory=list)  # the random ones among `ops`
    changes_metadata: bool = False  # of an argument: its sizes, its storage, or its part in autograd
    overlaps: bool = False  # whether one of them writes to memory that it also reads or writes as another element
    is_under_autocast: bool = False


@repair(HOOK, "test_a_case[a failed factorisation]")
def watching() -> Patches:
    """Record an `Observed` in the meta of each node that Dynamo runs during the block."""
    yield Wrap(dynamo_utils, "run_node", _run_node)


def _run_node(original: Callable[..., Any], tracer: Any, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
    def run(args: Any, kwargs: Any) -> Any:
        with observing(node, tracer.fake_mode, (args, kwargs)):
            return int_arguments.run_node(original, tracer, node, args, kwargs, *rest)

    def is_elementwise() -> bool:
        return bool(ops := node.meta[OBSERVED].ops) and all(map(_is_elementwise, ops))

    result = floats.run_with_examples(node.target, args, kwargs, run, is_elementwise)
    if (seen := node.meta.get(OBSERVED)) is None:
        return result
    if seen.random_ops:
        return eager_layouts.of_random_op(seen.ops[-1], result)
    return eager_layouts.corrected(
        node, seen.ops, result, (args, kwargs), lambda *real: original(tracer, node, *real, *rest)
    )


def _is_elementwise(op: Any) -> bool:
    """Whether the op is a view, a pointwise op or a loss, which is elementwise up to its reduction, and not random."""
    if not isinstance(op, OpOverload) or _declared(op)[1]:
        return False
    return (
        op.is_view or torch.Tag.pointwise in op.tags or any(each.name == "reduction" for each in op._schema.arguments)
    )


@contextmanager
def observing(node: Node, fake_mode: Any, arguments: Any, calls: list[Any] | None = None) -> Iterator[None]:
    """Record the ops that the node dispatches in the block. Only outermost ones count: fake mode caches the rest.

    `calls` gets (op, args, kwargs, result) for each.
    """
    seen, dispatch, depth = Observed(is_under_autocast=torch._C._is_any_autocast_enabled()), fake_mode.dispatch, 0
    tensors = tensors_in(arguments)
    before, layouts = list(map(_role_of, tensors)), list[Any]()

    def watched(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        nonlocal depth
        if depth or op is torch.ops.prim.device.default:
            return dispatch(op, types, args, kwargs)
        if note_op(seen, op, args, kwargs or {}) and not layouts:  # these are slow to read, so only now
            layouts.extend(map(_layout_of, tensors))
        depth += 1
        try:
            result = dispatch(op, types, args, kwargs)
        finally:
            depth -= 1
        if calls is not None:
            calls.append((op, args, kwargs or {}, result))
        return result

    with assigned(fake_mode, "dispatch", watched), fakes_repaired(), enable_python_dispatcher():
        with torch.autograd.set_multithreading_enabled(False):  # autograd's threads would not see our patches
            yield
    # The op may have found two sizes to be equal, which renames one. So both layouts are spelled only now.
    seen.changes_metadata = bool(layouts) and _spelled(layouts) != _spelled(map(_layout_of, tensors))
    for tensor, role in zip(tensors, before, strict=True):
        # A write of values that need gradients makes its target need them too, which is no change of metadata.
        seen.changes_metadata |= role[0] not in seen.written and _role_of(tensor) != role
    node.meta[OBSERVED] = seen


def note_op(seen: Observed, op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Add what the op's schema and tags declare. Returns the tensors that it writes to."""
    seen.ops.append(op)
    if not isinstance(op, OpOverload):
        return []
    mutable, is_seeded = _declared(op)
    if not (mutable or is_seeded):
        return []
    given = {each.name: each.default_value for each in op._schema.arguments}
    given.update(zip(list(given), args, strict=False), **kwargs)
    if is_seeded and given.get("dropout_p") != 0:  # attention carries the tag whether or not it drops
        seen.random_ops.append(op)
    info = torch._C._SchemaInfo(op._schema)  # type: ignore[attr-defined]
    info.add_argument_values({name: value for name, value in given.items() if type(value) is bool})
    written = tensors_in([given[name] for name in mutable if info.is_mutable(name)])
    seen.written.update(map(shapes.storage_id, written))
    is_elementwise = op is torch.ops.aten.copy_.default or torch.Tag.pointwise in op.tags
    seen.overlaps |= overlap.is_unsafe(written, tensors_in(list(given.values())), is_elementwise)
    return written


def count_writes(graph: torch.fx.Graph, fake: torch.Tensor) -> int:
    """Count the nodes traced so far that may have changed this fake tensor's values or metadata."""
    seen = (node.meta[OBSERVED] for node in graph.nodes if OBSERVED in node.meta)
    return sum(each.changes_metadata or shapes.storage_id(fake) in each.written for each in seen)


@functools.cache
def _declared(op: OpOverload) -> tuple[list[str], bool]:
    """The arguments that the op may write to, even undeclared as in batch norm, and whether it is random."""
    info = torch._C._SchemaInfo(op._schema)  # type: ignore[attr-defined]
    mutable = [each.name for each in op._schema.arguments if info.is_mutable(each.name)]
    return mutable, torch.Tag.nondeterministic_seeded in op.tags


def _role_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return shapes.storage_id(tensor), tensor.requires_grad, tensor.retains_grad


def _layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return shapes.storage_id(tensor), *tensor.shape, *strides


def _spelled(layouts: Any) -> list[tuple[Any, ...]]:
    return [(storage, *map(shapes.expression, sizes)) for storage, *sizes in layouts]
