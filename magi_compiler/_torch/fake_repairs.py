"""Repairs to what ops do on fake tensors. They apply while Dynamo runs a node or Inductor compiles a piece."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_impls import op_implementations_dict

from magi_compiler._torch import convolution_backends
from magi_compiler._torch.patches import replaced

_DROPOUT, _MASKED_SELECT = torch.ops.aten.dropout.default, torch.ops.aten.masked_select.default
_fake_masked_select = op_implementations_dict[_MASKED_SELECT]


@contextmanager
def fakes_repaired() -> Iterator[None]:
    _DROPOUT._dispatch_cache.clear()
    op_implementations_dict[_MASKED_SELECT] = _masked_select
    try:
        with replaced(_DROPOUT, "py_kernels", dict.fromkeys(_DROPOUT.py_kernels, _dropout)):
            with convolution_backends.chosen_without_guards():
                yield
    finally:
        op_implementations_dict[_MASKED_SELECT] = _fake_masked_select
        _DROPOUT._dispatch_cache.clear()


def _dropout(tensor: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Dropout as in eager: returns its input if it drops nothing, and uses no random numbers if it drops everything.

    The Python version that tracing uses returns a copy, and advances the generator. This can go when the two agree.
    """
    if not train or p == 0:
        return tensor
    return tensor * 0 if p == 1 else torch.ops.aten.native_dropout(tensor, p, train)[0]  # type: ignore[no-any-return]


def _masked_select(fake_mode: Any, op: Any, self: torch.Tensor, mask: torch.Tensor) -> Any:
    """Broadcast the input against the mask before running the fake `masked_select`.

    Torch bounds the result's length by the input's size, though a larger mask broadcasts the input. The bound becomes
    an assertion that fails on valid calls. This can go when torch broadcasts first.
    """
    with fake_mode:
        self, mask = torch.broadcast_tensors(self, mask)
    return _fake_masked_select(fake_mode, op, self, mask)
