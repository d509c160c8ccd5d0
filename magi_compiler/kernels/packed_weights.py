"""Merged and packed copies of frozen weights.

A copy is made again when a weight's address or version changes, and after an optimizer has stepped the weight.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from magi_compiler._torch import generated
from magi_compiler.tensors import has_memory

Pair = tuple[Tensor, Tensor | None]

# Shared by all pieces, so that the variants of one model hold one copy between them.
_copies: dict[tuple[Any, ...], tuple[list[int], Pair]] = {}
_watched: set[tuple[Any, ...]] = set()  # (the key of a copy, the id of a storage that it was made from)


class Form:
    """One way to lay out a group of weights: merged into one matrix, and then packed if a kernel asks for that.

    A call site gets the current copy from `of` on each call. Forms with equal names share their copies.
    """

    def __init__(self, name: str, pack: Callable[[Tensor], Tensor] | None = None) -> None:
        self.name, self._pack = name, pack

    def _make(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Pair:
        weight = torch.cat(list(weights)).contiguous()
        return weight if self._pack is None else self._pack(weight), torch.cat(list(biases)) if biases else None

    def _key(self, sources: Sequence[Tensor]) -> tuple[Any, ...]:
        return (self.name, *map(Tensor.data_ptr, sources))

    def of(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Pair:
        sources = [*weights, *biases]
        key, versions = self._key(sources), generated.versions(sources)
        known = _copies.get(key)
        if known is None or known[0] != versions:
            with torch.no_grad():
                known = _copies[key] = (versions, self._make(weights, biases))
            _drop_with_storages(key, sources)
            _follow_optimizers()
        return known[1]

    def forget(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
        _copies.pop(self._key([*weights, *biases]), None)


def _drop_with_storages(key: tuple[Any, ...], sources: Sequence[Tensor]) -> None:
    """Drop the copy when a source's storage is freed, since another weight may then get the same address.

    The weak references are to storages, because `swap_tensors` refuses a tensor that has one.
    """
    for source in sources:
        storage = source.untyped_storage()
        if (watch := (key, id(storage))) not in _watched:
            _watched.add(watch)
            weakref.finalize(storage, _drop, watch)


@functools.cache
def _follow_optimizers() -> None:
    """Drop copies after optimizer steps: fused ones and writes through `.data` do not bump a weight's version."""
    register_optimizer_step_post_hook(_drop_stepped)


def _drop_stepped(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or not _copies:  # a compiled step bumps the versions
        return
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    stepped = {id(weight.untyped_storage()) for weight in weights if has_memory(weight)}
    for key, storage in list(_watched):
        if storage in stepped:
            _copies.pop(key, None)


def _drop(watch: tuple[Any, ...]) -> None:
    _watched.discard(watch)
    _copies.pop(watch[0], None)
