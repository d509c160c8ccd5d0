"""Bringing weights from the host ahead of their turn. `schedule` decides; this carries it out.

A weight is either in pinned host memory or on the device, never in both. So every write to it is seen.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler.config import OffloadConfig, OffloadPolicy
from magi_compiler.runtime.cuda import schedule
from magi_compiler.runtime.cuda.devices import Device

_TIMED_CALL = 2  # the first also loads kernels

# Pinning and moving change weights that other threads' calls may be reading.
_lock = threading.RLock()


@dataclass
class _Copy:
    buffers: dict[int, Tensor]  # by weight
    begun: Any
    done: Any


@dataclass
class _Timings:
    seconds: list[float]  # of each turn
    bandwidth: float


@dataclass
class Streamer:
    """The offload of one variant, from call to call. It learns timings, and `begin` gives each call its `Stream`."""

    turns: list[list[int]]
    device: Device
    config: OffloadConfig
    calls: int = 0
    timings: _Timings | None = None
    _starts: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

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
        """Move to the device the weights that are worth keeping there."""
        self.timings, self._starts = timings, {}
        present = {number for number, weight in enumerate(weights) if self.device.holds(weight)}
        sizes = list(map(_bytes, weights))
        ratio = self.config.gpu_resident_weight_ratio
        for number in schedule.residents(self.turns, sizes, timings.seconds, present, ratio) - present:
            with torch.inference_mode(weights[number].is_inference()), torch.no_grad():
                copy = _upload(self.device, {number: weights[number]}, timed=False)
                self.device.wait_on_host(copy.done)
                weights[number].data = _like(copy.buffers[number], weights[number])


class Stream:
    """One call. The glue holds it open, and calls `fetch` at the beginning of each turn."""

    def __init__(self, streamer: Streamer, weights: list[Tensor]) -> None:
        self.streamer, self.device, self.weights = streamer, streamer.device, weights
        self.turn = -1
        self.copies: dict[int, _Copy] = {}  # by turn
        self.marks: list[Any] = []  # timed events: each turn's beginning and end

    def __enter__(self) -> None:
        with _lock:
            on_host = {number for number, weight in enumerate(self.weights) if not self.device.holds(weight)}
            for number in on_host:
                _pin(self.device, self.weights[number])
            self.sources = {number: self.weights[number].detach() for number in on_host}
            self.wanted = [[number for number in turn if number in on_host] for turn in self.streamer.turns]
            self.sizes = [sum(_bytes(self.sources[number]) for number in turn) for turn in self.wanted]
            self.starts = self.streamer.starts(self.sizes)
            self.streamer.calls += 1
            is_wanted = self.streamer.config.offload_policy is not OffloadPolicy.BASE and self.streamer.timings is None
            self.is_timed = is_wanted and self.streamer.calls >= _TIMED_CALL
        self.waiting = [turn for turn, wanted in enumerate(self.wanted) if wanted][::-1]

    def fetch(self) -> Sequence[Tensor]:
        self._end_turn()
        self.turn += 1
        while self.waiting and self.starts[self.waiting[-1]] <= self.turn:
            turn = self.waiting.pop()
            self.copies[turn] = _upload(self.device, {n: self.sources[n] for n in self.wanted[turn]}, self.is_timed)
        buffers = {}
        if self.turn in self.copies:
            self.device.wait("compute", self.copies[self.turn].done)
            buffers = self.copies[self.turn].buffers
        self._mark()
        numbers = self.streamer.turns[self.turn]
        return [_like(buffers[n], self.sources[n]) if n in buffers else self.weights[n] for n in numbers]

    def _mark(self) -> None:
        if self.is_timed and self.turn >= 0:
            self.marks.append(self.device.record("compute", timed=True))

    def _end_turn(self) -> None:
        self._mark()
        if self.turn in self.copies:
            self._free(self.copies[self.turn])

    def _free(self, copy: _Copy) -> None:
        while copy.buffers:
            self.device.free(copy.buffers.popitem()[1])

    def __exit__(self, kind: Any, *error: Any) -> None:
        """Once the call returns, its caller may write to the weights. After an error, copies may be under way too."""
        self._end_turn()
        if self.copies:
            self.device.wait_on_host(self.copies[max(self.copies)].done)
        for copy in self.copies.values():
            self._free(copy)
        if self.is_timed and kind is None:
            seconds = list(map(self.device.seconds, self.marks[::2], self.marks[1::2]))
            copying = sum(self.device.seconds(copy.begun, copy.done) for copy in self.copies.values())
            self.sources.clear()
            with _lock:
                self.streamer.settle(self.weights, _Timings(seconds, max(sum(self.sizes), 1) / max(copying, 1e-9)))


def _upload(device: Device, sources: dict[int, Tensor], timed: bool) -> _Copy:
    buffers = {number: device.allocate(tensors.span(each), each.dtype) for number, each in sources.items()}
    device.wait("copy", device.record("compute"))  # for the kernels that last used this memory
    begun = device.record("copy", timed=True) if timed else None
    for number, buffer in buffers.items():
        device.upload(buffer, tensors.flat(sources[number].detach()))
    return _Copy(buffers, begun, device.record("copy", timed))


def _pin(device: Device, weight: Tensor) -> None:
    if weight.numel() and not device.is_pinned(weight):
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            weight.data = _like(device.pin(tensors.flat(weight.detach())), weight)


def _like(buffer: Tensor, weight: Tensor) -> Tensor:
    return buffer.as_strided(weight.shape, weight.stride())


def _bytes(weight: Tensor) -> int:
    return tensors.span(weight) * weight.element_size()
