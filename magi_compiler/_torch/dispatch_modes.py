"""Dispatch modes that affect only the calling thread, and do not import Dynamo."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class ThreadMode(TorchDispatchMode):
    """A dispatch mode that leaves out the process-wide flags which `TorchDispatchMode` sets. Override `run`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch wraps the handler in a decorator that imports Dynamo

    def __enter__(self) -> "ThreadMode":
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None:  # as when DTensor works out a placement
            return op(*args, **(kwargs or {}))
        if any(kind is not torch.Tensor for kind in types):  # the subclass goes first, and its own ops come back here
            return NotImplemented
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@contextmanager
def no_dispatch_modes() -> Iterator[None]:
    """Take this thread's dispatch modes off for the length of the block."""
    with ExitStack() as stack:
        for _ in range(_C._len_torch_dispatch_stack()):
            stack.callback(_C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack(None))
        yield


def has_users_mode() -> bool:
    """Whether this thread has a dispatch mode that is not one of ours, such as a FLOP counter."""
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return not all(isinstance(mode, ThreadMode) for mode in modes)


def is_composite(op: Any) -> bool:
    """Whether the op is defined by other ops. In inference mode, a dispatch mode is given such an op whole."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def run_composite(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def run_meta_kernel(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the kernel that only gives the results' shapes, even for an op that takes no tensor."""
    return op.redispatch(_C.DispatchKeySet(_C.DispatchKey.Meta), *args, **kwargs)


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None
