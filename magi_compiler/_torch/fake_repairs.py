"""Patches of what ops do on fake tensors. They apply while Dynamo runs a node or Inductor compiles a subgraph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_impls import op_implementations_dict

from magi_compiler._torch import convolution_backends
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

aten = torch.ops.aten


@contextmanager
def fakes_repaired() -> Iterator[None]:
    with _idle_dropout(), _broadcast_masks(), convolution_backends.chosen_without_guards():
        yield


@repair(WRONG_RESULT, "test_random_numbers[equal_calls]")
def _idle_dropout() -> Patches:
    op = aten.dropout.default
    for key in list(op.py_kernels):
        yield Wrap(op.py_kernels, key, _dropout, clear_cache=op._dispatch_cache.clear)


@repair(WRONG_RESULT, "test_a_mask_that_is_larger_than_its_input")
def _broadcast_masks() -> Patches:
    yield Wrap(op_implementations_dict, aten.masked_select.default, _masked_select)


def _dropout(original: Any, tensor: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Dropout as in eager: returns its input if it drops nothing, and uses no random numbers if it drops everything.

    The Python version that tracing uses returns a copy, and advances the generator.
    """
    if not train or p == 0:
        return tensor
    return tensor * 0 if p == 1 else aten.native_dropout(tensor, p, train)[0]  # type: ignore[no-any-return]


def _masked_select(original: Any, fake_mode: Any, op: Any, self: torch.Tensor, mask: torch.Tensor) -> Any:
    """Broadcast the input against the mask before running the fake `masked_select`.

    Torch bounds the result's length by the input's size, though a larger mask broadcasts the input. The bound becomes
    an assertion that fails on valid calls.
    """
    with fake_mode:
        self, mask = torch.broadcast_tensors(self, mask)
    return original(fake_mode, op, self, mask)
