"""Telling storages apart, for real and fake tensors alike."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

INTENDED = "magi_intended"  # an attribute of the fake tensors that are copied from one layer to the next
ORIGINAL = "magi_original"  # a key in the meta of their nodes


class Intended(NamedTuple):
    """The storage that a fake tensor copied by layer reuse should have. `fake_copies.take_storage` moves it there."""

    storage: torch.UntypedStorage
    is_view: bool


class Original(NamedTuple):
    """The fake tensors of the node that layer reuse copied this one from. Only they show what autograd saved."""

    result: Any
    operands: list[Any]
    storages: dict[int | None, torch.UntypedStorage]  # the copy's counterpart of each, by id


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    intended: Intended | None = vars(tensor).get(INTENDED)
    return tensor.untyped_storage() if intended is None else intended.storage


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None or (INTENDED in vars(tensor) and vars(tensor)[INTENDED].is_view)


def id_of(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def storage_id(tensor: torch.Tensor) -> int | None:
    try:
        return id_of(storage_of(tensor))
    except (RuntimeError, NotImplementedError):  # sparse, or inside a torch.func transform
        return None


def storage_users(storage: torch.UntypedStorage) -> int:
    """Count the tensors and other C++ objects that refer to the storage."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_only_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor, C++ object or handle refers to the tensor or its storage. A view's unused base may.

    Python's references to the tensor itself are not counted.
    """
    return _users(tensor) in _users_when_alone()


def _users(tensor: Any) -> tuple[Any, ...]:
    storage, base = tensor.untyped_storage(), tensor._base
    of_base = None if base is None else (base._use_count(), sys.getrefcount(base))
    return tensor._use_count(), storage_users(storage), sys.getrefcount(storage), of_base


@functools.cache
def _users_when_alone() -> tuple[Any, ...]:
    """The counts for a new tensor and for a view of one, which differ between releases of torch and of Python."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        return _users(torch.empty(1)), _users(torch.empty(1)[:])


def has_memory(value: Any) -> bool:
    is_dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_dense and not is_zero_tensor(value)


def address_of(value: Any) -> int:
    """The address at which a real tensor's storage starts. 0 if it is empty, or for any other value."""
    return int(value.untyped_storage().data_ptr()) if has_memory(value) else 0


def borrowed(address: int, device: torch.device, size: int, memory_owner: Any) -> torch.UntypedStorage:
    """A storage that does not own its memory, and keeps `memory_owner` alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    storage.memory_owner = memory_owner
    return storage  # type: ignore[no-any-return]


def is_zero_tensor(value: Any) -> bool:
    """Whether the value is a ZeroTensor, which has no memory. Autograd returns one for a gradient that is always 0."""
    return isinstance(value, torch.Tensor) and value._is_zerotensor()


def with_flags(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    """Set the tensor's conjugate and negative bits, and return it."""
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    return tensor


def dim_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dims from the outermost in memory to the innermost. Of two with one stride, a dim of size 1 is the inner."""
    return sorted(range(len(sizes)), key=lambda dim: (-strides[dim], sizes[dim] <= 1))
