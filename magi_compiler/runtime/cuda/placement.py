"""Choosing a CUDA graph's static inputs, which it reads in place. The others are copied in before each replay."""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors

_LARGE_BYTES = 2**16
_MOVES_FORGIVEN = 2  # a weight that has moved more often is copied like any other input
_CALLS_WAITED = 2  # to see if a large input, such as a new request's KV cache, keeps its address


class Placement:
    """Chooses a CUDA graph's static inputs. An input "lasts" if its storage was already seen in an earlier call."""

    def __init__(self, written: Sequence[int]) -> None:
        self._written = set(written)
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._moves: collections.Counter[int] = collections.Counter()
        self._waits = 0

    def remember(self, inputs: Sequence[Any]) -> None:
        self._seen.update(each.untyped_storage() for each in inputs if tensors.has_memory(each))

    def choose(self, inputs: Sequence[Any], before: Mapping[int, int]) -> list[int] | None:
        """The positions of the inputs to read in place, or None to run this call uncaptured.

        `before` has the address of each input that the latest capture of this size reads in place.
        """
        verdicts = {at: self._stays(at, each, before) for at, each in enumerate(inputs) if tensors.has_memory(each)}
        self.remember(inputs)
        self._waits = self._waits + 1 if None in verdicts.values() else 0
        return None if self._waits else [at for at, stays in verdicts.items() if stays]

    def _stays(self, position: int, tensor: Tensor, before: Mapping[int, int]) -> bool | None:
        lasts, is_written = tensor.untyped_storage() in self._seen, position in self._written
        is_large = tensors.memory_span(tensor)[1] >= _LARGE_BYTES
        self._moves[position] += before.get(position, tensor.data_ptr()) != tensor.data_ptr()
        if isinstance(tensor, torch.nn.Parameter):
            return self._moves[position] <= _MOVES_FORGIVEN
        if not (is_large or is_written):
            return lasts and not self._moves[position]
        if not lasts and ((is_large and is_written) or (position in before and self._waits < _CALLS_WAITED)):
            return None
        return lasts
