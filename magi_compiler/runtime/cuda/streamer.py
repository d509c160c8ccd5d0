"""Prefetching offloaded weights to the GPU ahead of each *unit* (a compiled subgraph or eager op) that uses them.

A weight is either in pinned host memory or on the device, never in both. So every write to it is seen.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import attributes, memory
from magi_compiler.config import OffloadConfig, OffloadPolicy
from magi_compiler.errors import warn
from magi_compiler.runtime.cuda import schedule
from magi_compiler.runtime.cuda.devices import Device

_TIMED_CALL = 2  # the first also loads kernels

# Pinning and moving change weights that other threads' calls may be reading.
_lock = threading.RLock()


@dataclass
class _Copy:
    buffers: dict[int, list[Tensor]]  # by weight; a quantised one has several parts
    begun: Any
    done: Any


@dataclass
class _Timings:
    seconds: list[float]  # of each unit
    bandwidth: float


@dataclass
class Streamer:
    """The weight offload of one compiled graph, with timings kept across calls. `begin` starts one call's copies."""

    units: list[list[int]]
    device: Device
    config: OffloadConfig
    are_weights_frozen: bool  # or else the caller may write to one after its copy for the next call has begun
    calls: int = 0
    ahead: tuple[Any, dict[int, _Copy]] | None = None  # a key, and the next call's first copies by unit
    can_pin: bool = True
    timings: _Timings | None = None
    _starts: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

    @functools.cached_property
    def last_unit(self) -> int:
        """The last unit that uses any weights."""
        return max((at for at, unit in enumerate(self.units) if unit), default=0)

    def begin(self, weights: list[Tensor]) -> "Stream":
        return Stream(self, weights)

    def starts(self, sizes: list[int]) -> list[int]:
        if (key := tuple(sizes)) not in self._starts:
            if self.timings is not None and self.config.offload_policy is OffloadPolicy.HEURISTIC and any(sizes):
                bandwidth = self.timings.bandwidth * self.config.bandwidth_safety_factor
                self._starts = {key: schedule.latest_starts(sizes, self.timings.seconds, bandwidth)}
            else:
                self._starts = {key: schedule.fixed_starts(sizes)}
        return self._starts[key]

    def settle(self, weights: list[Tensor], timings: _Timings) -> None:
        """Record the timings, and move the weights that the schedule makes resident to the GPU for good."""
        self.timings, self._starts = timings, {}
        present = {number for number, weight in enumerate(weights) if self.device.holds(weight)}
        sizes = list(map(_bytes, weights))
        given = self.config.gpu_resident_weight_bytes
        budget = self.config.gpu_resident_weight_ratio * sum(sizes) if given is None else given
        movable = _with_memory_of_their_own(weights)
        units = [[number for number in unit if number in movable] for unit in self.units]
        for number in schedule.residents(units, sizes, timings.seconds, present, budget) - present:
            with torch.inference_mode(weights[number].is_inference()), torch.no_grad():
                copy = _upload(self.device, {number: weights[number]}, timed=False)
                self.device.wait_on_host(copy.done)
                weights[number].data = _weight_on(copy.buffers[number], weights[number])

    def pin(self, weight: Tensor) -> None:
        for part in attributes.plain_tensors(weight):
            if self.can_pin and part.numel() and not self.device.is_pinned(part) and not self.device.pin(part):
                self.can_pin = False
                warn(
                    "CUDA cannot pin the memory of an offloaded weight, so copies will not overlap with compute. "
                    "If it is mapped from a file, load it with a copy. If pinned memory is limited, raise that limit."
                )


class Stream:
    """The prefetching for one call. The graph runs inside this context, and calls `fetch` as each unit begins."""

    def __init__(self, streamer: Streamer, weights: list[Tensor]) -> None:
        self.streamer, self.device, self.weights = streamer, streamer.device, weights
        self.unit = -1
        self.copies: dict[int, _Copy] = {}  # by unit
        self.ahead: dict[int, _Copy] = {}  # by unit, prefetched for the next call
        self.marks: list[Any] = []  # timed events: each unit's beginning and end

    def __enter__(self) -> None:
        with _lock:
            on_host = {number for number, weight in enumerate(self.weights) if not self.device.holds(weight)}
            for number in on_host:
                self.streamer.pin(self.weights[number])
            self.sources = {number: _held(self.weights[number]) for number in on_host}
            self.wanted = [[number for number in unit if number in on_host] for unit in self.streamer.units]
            self.sizes = [sum(_bytes(self.sources[number]) for number in unit) for unit in self.wanted]
            self.starts = self.streamer.starts(self.sizes)
            self.streamer.calls += 1
            is_wanted = self.streamer.config.offload_policy is not OffloadPolicy.BASE and self.streamer.timings is None
            self.is_timed = is_wanted and self.streamer.calls >= _TIMED_CALL
            ahead, self.streamer.ahead = self.streamer.ahead, None
        if ahead is not None and ahead[0] == self._ahead_key() and not self.is_timed:
            self.copies = ahead[1]
        elif ahead is not None:
            self._free(*ahead[1].values())
        self.waiting = [unit for unit, wanted in enumerate(self.wanted) if wanted and unit not in self.copies][::-1]

    def _ahead_key(self) -> Any:
        """What must match for the next call to use prefetched copies: the source weights, and the compute stream.

        The stream matters because torch returns freed memory straight to the stream that allocated it.
        """
        return self.device.compute_stream(), self._first_sources()

    def _first_sources(self) -> dict[int, list[Any]]:
        """The storages of the weights whose copies start with the call, by unit."""
        first = (unit for unit, wanted in enumerate(self.wanted) if wanted and self.starts[unit] == 0)
        parts = {unit: [attributes.plain_tensors(self.sources[n]) for n in self.wanted[unit]] for unit in first}
        return {
            unit: [weakref.ref(x.untyped_storage()) for each in found for x in each] for unit, found in parts.items()
        }

    def _start(self, unit: int) -> _Copy:
        return _upload(self.device, {number: self.sources[number] for number in self.wanted[unit]}, self.is_timed)

    def fetch(self) -> Sequence[Tensor]:
        self._end_unit()
        self.unit += 1
        while self.waiting and self.starts[self.waiting[-1]] <= self.unit:
            unit = self.waiting.pop()
            self.copies[unit] = self._start(unit)
        if self.streamer.are_weights_frozen and self.unit == self.streamer.last_unit and not self.is_timed:
            self.ahead = {unit: self._start(unit) for unit in self._first_sources()}
        buffers = {}
        if self.unit in self.copies:
            self.device.wait("compute", self.copies[self.unit].done)
            buffers = self.copies[self.unit].buffers
        self._mark()
        numbers = self.streamer.units[self.unit]
        return [_weight_on(buffers[n], self.sources[n]) if n in buffers else self.weights[n] for n in numbers]

    def _mark(self) -> None:
        if self.is_timed and self.unit >= 0:
            self.marks.append(self.device.record("compute", timed=True))

    def _end_unit(self) -> None:
        self._mark()
        if self.unit in self.copies:
            self._free(self.copies[self.unit])

    def _free(self, *copies: _Copy) -> None:
        for copy in copies:
            while copy.buffers:
                for buffer in copy.buffers.popitem()[1]:
                    self.device.free(buffer)

    def __exit__(self, kind: Any, *error: Any) -> None:
        """Wait for pending copies, since the caller may now write to the weights, and use the timings if measured."""
        self._end_unit()
        if latest := self.ahead or self.copies:
            self.device.wait_on_host(latest[max(latest)].done)
        self._free(*self.copies.values())
        if self.ahead:
            self.streamer.ahead = (self._ahead_key(), self.ahead)
        if self.is_timed and kind is None:
            seconds = list(map(self.device.seconds, self.marks[::2], self.marks[1::2]))
            copying = sum(self.device.seconds(copy.begun, copy.done) for copy in self.copies.values())
            self.sources.clear()
            with _lock:
                self.streamer.settle(self.weights, _Timings(seconds, max(sum(self.sizes), 1) / max(copying, 1e-9)))


def _upload(device: Device, sources: dict[int, Tensor], timed: bool) -> _Copy:
    parts = {number: attributes.plain_tensors(each) for number, each in sources.items()}
    buffers = {number: [device.allocate(tensors.span(x), x.dtype) for x in each] for number, each in parts.items()}
    device.wait("copy", device.record("compute"))  # for the kernels that last used this memory
    begun = device.record("copy", timed=True) if timed else None
    for number in sources:
        for buffer, part in zip(buffers[number], parts[number], strict=True):
            device.upload(buffer, tensors.flat(part.detach()))
    return _Copy(buffers, begun, device.record("copy", timed))


def _held(weight: Tensor) -> Tensor:
    """Return a tensor that keeps the weight's host memory alive, even if another thread moves the weight to the GPU."""
    return weight.detach() if tensors.has_memory(weight) else weight


def _weight_on(buffers: list[Tensor], weight: Tensor) -> Tensor:
    pairs = zip(buffers, attributes.plain_tensors(weight), strict=True)
    return attributes.with_plain_tensors(
        weight, (buffer.as_strided(part.shape, part.stride()) for buffer, part in pairs)
    )


def _bytes(weight: Tensor) -> int:
    return sum(tensors.memory_span(part)[1] for part in attributes.plain_tensors(weight))


def _with_memory_of_their_own(weights: list[Tensor]) -> set[int]:
    """The indices of the weights that can move to the device: plain tensors that have a whole storage to themselves."""
    users = collections.Counter(map(memory.storage_id, weights))
    plain = ((number, each) for number, each in enumerate(weights) if tensors.has_memory(each))
    return {n for n, x in plain if users[memory.storage_id(x)] == 1 and x.untyped_storage().nbytes() == _bytes(x)}
