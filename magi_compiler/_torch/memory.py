"""Telling storages apart, for real and fake tensors alike."""

import torch


def storage_id(tensor: torch.Tensor) -> int | None:
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):  # sparse, or inside a torch.func transform
        return None


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors and other C++ objects refer to it."""
    return torch._C._storage_Use_Count(storage._cdata)
