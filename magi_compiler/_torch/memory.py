"""Telling storages apart, for real and fake tensors alike."""

import torch


def storage_id(tensor: torch.Tensor) -> int | None:
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):  # sparse, or inside a torch.func transform
        return None
