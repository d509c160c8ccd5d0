"""Repairs for where a fake tensor differs from the real one: in `.data`, `._base`, its strides and its version."""

import collections
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.variables import TensorVariable, builder
from torch._subclasses.fake_tensor import FakeTensor

from magi_compiler._torch import fx, generated, shapes, versions
from magi_compiler._torch.break_sites import prefers_break
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction, on_attribute_reads
from magi_compiler._torch.dynamo.watch import OBSERVED
from magi_compiler._torch.patches import MISSING_GUARD, SPEED, WRONG_RESULT, Patches, Wrap, repair
from magi_compiler._torch.undo import assigned
from magi_compiler.containers import tensors_in


def _memory(variable: Any) -> tuple[Any, ...] | None:
    """Where a plain tensor's elements lie: the node that it is a view of, its dtype and its layout."""
    fake: Any = variable.proxy.node.meta[fx.EXAMPLE_VALUE] if type(variable) is TensorVariable else None
    if not shapes.is_plain_tensor(fake):
        return None
    extents = (*fake.shape, *fake.stride(), fake.storage_offset())
    return _origin(variable.proxy.node, shapes.storage_id(fake)), fake.dtype, *map(shapes.expression, extents)


def _lazy_signs(variable: Any) -> tuple[bool, bool]:
    """Whether a tensor is read as conjugated and as negated, which `.data` takes over and `set_` does not."""
    fake = variable.proxy.node.meta[fx.EXAMPLE_VALUE] if isinstance(variable, TensorVariable) else None
    return (False, False) if fake is None else (fake.is_conj(), fake.is_neg())


def _origin(node: Any, storage: int | None) -> Any:
    """The first node on this one's chain of views. Two inputs differ here, as no guard says that they share memory."""
    for source in node.all_input_nodes:
        if storage in map(shapes.storage_id, tensors_in(source.meta.get(fx.EXAMPLE_VALUE))):
            return _origin(source, storage)
    return node


def _data_set(frame: Any, instruction: Any) -> AbstractContextManager[None] | None:
    """Skip a `tensor.data = value` that changes nothing, as in `weight.data *= mask`, or else break if need be.

    Dynamo traces the assignment as `set_`, which cannot follow a write and cuts off the tensor's gradient.
    """
    if instruction.argval != "data" or not isinstance(frame.stack[-1], TensorVariable):
        return None
    value, tensor = (each.realize() for each in frame.stack[-2:])
    has_same_signs = _lazy_signs(tensor) == _lazy_signs(value)
    if has_same_signs and (memory := _memory(tensor)) is not None and memory == _memory(value):
        return assigned(frame, "dispatch_table", {instruction.opcode: lambda *_: frame.popn(2)})
    if prefers_break(frame.f_code) or not has_same_signs or (tensor.requires_grad and torch.is_grad_enabled()):
        break_graph("It gives a tensor other memory through `.data`", "Python assigns it.")
    return None


def _base_read(frame: Any, owner: Any, name: str, is_test: bool) -> None:
    """Break at a read of `._base` outside torch, since no guard checks whether an input is a view, or of what."""
    if name == "_base" and isinstance(owner, TensorVariable):
        if not versions.is_versioned_file(frame.f_code.co_filename):
            break_graph("It asks for the base of a view", "Python reads it from the real tensor.")


class _Copies:
    """Keeps current what each of Dynamo's variables has copied from its fake tensor: sizes, strides, `requires_grad`.

    After an in-place op, Dynamo refreshes at most the variable whose method was called. Other variables may stand for
    the same tensor, its base or its views.
    """

    def __init__(self) -> None:
        self._new: list[Any] = []
        self._by_storage: dict[int | None, list[Any]] = collections.defaultdict(list)

    def made(self, original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        self._new.append(variable)

    def ran(self, original: Any, tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
        result = original(tracer, node, args, kwargs, *rest)
        if (seen := node.meta.get(OBSERVED)) is not None and (seen.written or seen.changes_metadata):
            operands = map(shapes.storage_id, tensors_in((args, kwargs))) if seen.changes_metadata else ()
            self._refresh(seen.written.union(operands))
        return result

    def _refresh(self, storages: set[int | None]) -> None:
        for variable in self._new:
            if isinstance(fake := variable.proxy.node.meta.get(fx.EXAMPLE_VALUE), torch.Tensor):
                self._by_storage[shapes.storage_id(fake)].append(variable)
        # These are sorted again next time, as the op may have given them another storage.
        self._new = [variable for each in storages for variable in self._by_storage.pop(each, ())]
        for variable in self._new:
            now = TensorVariable.specialize(variable.proxy.node.meta[fx.EXAMPLE_VALUE])
            for name in ("ndim", "_size", "stride", "is_contiguous", "requires_grad", "has_grad_fn"):
                setattr(variable, name, now.get(name))


def _as_unwritten(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Undo the version bump from the `set_` through which a fake input shares an earlier one's memory."""
    fake = original(*args, **kwargs)
    if isinstance(fake, FakeTensor) and fake._base is None and shapes.was_written(fake):
        generated.uncount_write(fake)
    return fake


@repair(WRONG_RESULT, "test_a_weight_that_gets_other_data_keeps_its_gradient")
def assigned_data() -> Patches:
    yield OnInstruction(["STORE_ATTR"], _data_set)


@repair(MISSING_GUARD, "test_a_case[the base of a view]")
def bases_of_views() -> Patches:
    yield from on_attribute_reads(_base_read)


@repair(WRONG_RESULT, "test_every_name_of_a_tensor_sees_what_an_op_changes_in_place")
def metadata_after_writes() -> Patches:
    copies = _Copies()
    yield Wrap(TensorVariable, "__init__", copies.made)
    yield Wrap(dynamo_utils, "run_node", copies.ran)


@repair(SPEED, "test_arguments_that_only_share_a_storage_count_as_unwritten")
def versions_of_aliased_inputs() -> Patches:
    yield Wrap(builder, "wrap_to_fake_tensor_and_record", _as_unwritten)
