"""Replaying a piece, or a whole call, as a CUDA graph.

A graph reads and writes fixed addresses. An input that outlives the call, such as a weight or a KV cache, is used
where it lies, and its address is checked before each replay. Other inputs are copied into buffers of ours, and outputs
are copied out.
"""

import collections
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import generated
from magi_compiler.runtime.cuda.devices import Device, Pool
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.program import CaptureFacts

_MOVES_FORGIVEN = 2  # a weight that has moved more often is copied like any other input
_SIZES_REMEMBERED = 1024  # of those seen once

_pools: "weakref.WeakValueDictionary[Device, Pool]" = weakref.WeakValueDictionary()


@dataclass
class _Capture:
    addresses: dict[int, int]  # of the inputs that are used where they lie, by position
    buffers: dict[int, Tensor]  # for the others
    outputs: Sequence[Any]
    replay: Callable[[], None]


class Recorder:
    """The captures of one place in the glue. Layers that share a piece have other weights, so each has its own."""

    def __init__(self, name: str, facts: CaptureFacts, device: Device, max_sizes: int, notes: list[str]) -> None:
        self.name, self.device, self.max_sizes, self.notes = name, device, max_sizes, notes
        self.lasting, self.written = facts.lasting, facts.written
        self.pool = _pools.setdefault(device, Pool())
        self.captures: dict[Any, _Capture] = {}
        self.replays = 0
        self._warmed: dict[Any, dict[int, int]] = {}  # the lasting inputs' addresses at the first call of each size
        self._moves: collections.Counter[int] = collections.Counter()
        self._is_capturable = True
        if facts.obstacle:
            self._give_up(facts.obstacle)

    def call(self, function: PieceFunction, args: list[Any]) -> Sequence[Any]:
        if self._is_capturable and not self.device.is_capturing():
            size = tuple(map(_size_of, args))
            if size not in self.captures and size not in self._warmed:
                return self._warm_up(function, args, size)
            with self.pool.lock:
                if (capture := self._current(function, args, size)) is not None:
                    return self._replay(capture, args)
        return function(args)

    def _warm_up(self, function: PieceFunction, args: list[Any], size: Any) -> Sequence[Any]:
        """Kernels load and libraries choose algorithms on a first call, which a capture does not allow."""
        addresses = {position: args[position].data_ptr() for position in self.lasting if _is_tensor(args[position])}
        inputs = list(args)
        outputs = function(args)
        if _storages(inputs) & _storages(outputs):
            self._give_up("an output shares its memory with an input")
        elif tensors.overlaps([each for each in inputs if _is_tensor(each)], _among_tensors(inputs, self.written)):
            self._give_up("an input that is written to shares its memory with another")
        elif len(self._warmed) >= _SIZES_REMEMBERED:
            self._warmed.clear()
        self._warmed[size] = addresses
        return outputs

    def _current(self, function: PieceFunction, args: list[Any], size: Any) -> _Capture | None:
        capture = self.captures.get(size)
        if capture is None and len(self.captures) >= self.max_sizes:
            self._note(f"runs new sizes uncaptured, because it has {self.max_sizes}. Raise cudagraph_max_sizes")
            return None
        known = self._warmed.get(size, {}) if capture is None else capture.addresses
        moved = [position for position, address in known.items() if args[position].data_ptr() != address]
        if capture is not None and not moved:
            return capture
        self._moves.update(moved)
        staying = [p for p in known if self._moves[p] <= _MOVES_FORGIVEN * isinstance(args[p], torch.nn.Parameter)]
        return self._capture(function, args, size, staying)

    def _capture(self, function: PieceFunction, args: list[Any], size: Any, staying: list[int]) -> _Capture | None:
        copied = [position for position, each in enumerate(args) if _is_tensor(each) and position not in staying]
        buffers = {position: self._buffer(position, args[position]) for position in copied}
        try:
            outputs, replay = self.device.capture(function, [buffers.get(*each) for each in enumerate(args)], self.pool)
        except RuntimeError as error:
            self._give_up(f"its capture failed: {str(error).strip().splitlines()[0].rstrip('.')}")
            return None
        self.captures[size] = _Capture({p: args[p].data_ptr() for p in staying}, buffers, outputs, replay)
        return self.captures[size]

    def _buffer(self, position: int, like: Tensor) -> Tensor:
        """All captures share these, as only one runs at a time."""
        key = (position, tensors.span(like), like.dtype)
        with torch.inference_mode(False):  # a later call may be made outside it
            if key not in self.pool.buffers:
                self.pool.buffers[key] = self.device.allocate(*key[1:])
            return self.pool.buffers[key].as_strided(like.shape, like.stride())

    def _replay(self, capture: _Capture, args: list[Any]) -> Sequence[Any]:
        if self.pool.last_use is not None:  # perhaps on another thread's stream
            self.device.wait("compute", self.pool.last_use)
        with torch.no_grad():
            for position, buffer in capture.buffers.items():
                tensors.flat(buffer).copy_(tensors.flat(args[position]))
            capture.replay()
            for position in self.written:
                if position in capture.buffers:
                    tensors.unbroadcast(args[position]).copy_(tensors.unbroadcast(capture.buffers[position]))
                else:
                    generated.increment_version([args[position]])
            outputs = _copies(capture.outputs)
        self.pool.last_use = self.device.record("compute")
        self.replays += 1
        args.clear()
        return outputs

    def _give_up(self, why: str) -> None:
        self._is_capturable = False
        self.captures.clear()
        self._note(f"runs without a CUDA graph, because {why}")

    def _note(self, what: str) -> None:
        if (note := f"{self.name} {what}.") not in self.notes:
            self.notes.append(note)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _among_tensors(values: list[Any], positions: list[int]) -> list[int]:
    return [sum(map(_is_tensor, values[:position])) for position in positions]


def _size_of(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, Tensor) else value


def _storages(values: Sequence[Any]) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in values if _is_tensor(value) and value.numel()}


def _copies(outputs: Sequence[Any]) -> tuple[Any, ...]:
    """Outputs that share memory still do."""
    made: dict[int, Any] = {}
    storages: dict[int, torch.UntypedStorage] = {}
    for each in outputs:
        if _is_tensor(each) and id(each) not in made:
            storage = each.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.clone()
            layout = (each.storage_offset(), each.shape, each.stride())
            made[id(each)] = each.new_empty(0).set_(storages[storage.data_ptr()], *layout)
    return tuple(made.get(id(each), each) for each in outputs)
