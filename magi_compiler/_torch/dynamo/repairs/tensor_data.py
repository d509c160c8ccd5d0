"""Uses of a tensor's `.data` and `._base`, which Dynamo answers from a fake tensor that lacks the real one's past."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable

from magi_compiler._torch import fx, shapes, versions
from magi_compiler._torch.break_sites import prefers_break
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnInstruction, on_attribute_reads
from magi_compiler._torch.patches import replaced


def _memory(variable: Any) -> tuple[Any, ...] | None:
    if type(variable) is not TensorVariable or not shapes.is_plain_tensor(
        fake := variable.proxy.node.meta[fx.EXAMPLE_VALUE]
    ):
        return None
    extents = (*fake.shape, *fake.stride(), fake.storage_offset())
    return shapes.storage_id(fake), fake.dtype, *map(shapes.expression, extents)


def _data_set(frame: Any, instruction: Any) -> AbstractContextManager[None] | None:
    """Skip a `tensor.data = value` that changes nothing, as in `weight.data *= mask`, or else break if need be.

    Dynamo traces the assignment as `set_`, which cannot follow a write and cuts off the tensor's gradient.
    """
    if instruction.argval != "data" or not isinstance(frame.stack[-1], TensorVariable):
        return None
    value, tensor = (each.realize() for each in frame.stack[-2:])
    if (memory := _memory(tensor)) is not None and memory == _memory(value):
        return replaced(frame, "dispatch_table", {instruction.opcode: lambda *_: frame.popn(2)})
    if prefers_break(frame.f_code) or (tensor.requires_grad and torch.is_grad_enabled()):
        break_graph("It gives a tensor other memory through `.data`", "Python assigns it.")
    return None


def _base_read(frame: Any, owner: Any, name: str, is_test: bool) -> None:
    """Break at a read of `._base` outside torch, since no guard checks whether an input is a view, or of what."""
    if name == "_base" and isinstance(owner, TensorVariable):
        if not versions.is_versioned_file(frame.f_code.co_filename):
            break_graph("It asks for the base of a view", "Python reads it from the real tensor.")


REPAIRS = [OnInstruction(["STORE_ATTR"], _data_set), *on_attribute_reads(_base_read)]
