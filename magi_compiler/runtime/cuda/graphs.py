"""Replaying each piece of a call, or the whole call, as a CUDA graph. Either is a *step*.

A graph reads and writes fixed addresses. The steps of one call are captured together, as a *chain*, so each reads the
outputs of the earlier ones in place. `placement` says which of the call's inputs are read in place too. All else
is copied into static input buffers, and the call's outputs are copied out.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import generated, memory
from magi_compiler.runtime.cuda.devices import Device
from magi_compiler.runtime.cuda.placement import Placement
from magi_compiler.runtime.cuda.pool import Layout, Outputs, Pool
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.program import CaptureFacts

_SIZES_REMEMBERED = 1024  # how many warmed-up input sizes are remembered

_pools: "weakref.WeakValueDictionary[Device, Pool]" = weakref.WeakValueDictionary()


@dataclass
class _Capture:
    """The CUDA graph of one step. Its inputs are given by position."""

    addresses: dict[int, int]  # of the inputs that it reads in place, where the chain has not checked them
    sizes: dict[int, Any]  # of the inputs that the chain has not checked
    buffers: dict[int, Tensor]  # for the inputs that are copied
    spared: set[int]  # the earlier outputs that it does not overwrite
    outputs: Outputs
    replay: Callable[[], None]


@dataclass
class _Chain:
    """The CUDA graphs of all the steps of one call, for one size. The call's inputs are given by position."""

    addresses: dict[int, int]  # of the inputs that it reads in place
    storages: "list[weakref.ref[torch.UntypedStorage]]"  # of the same inputs
    buffers: dict[int, Tensor] = field(default_factory=dict)  # for the inputs that are copied once for all steps
    captures: dict[int, _Capture] = field(default_factory=dict)  # by step


class Recorder:
    """Captures and replays the CUDA graphs of one traced graph.

    `call` wraps each call of the whole graph, and `step` wraps each part of it that becomes one CUDA graph.
    """

    def __init__(
        self, whole: CaptureFacts, steps: list[tuple[str, CaptureFacts]], device: Device, limit: int, notes: list[str]
    ) -> None:
        """Prepare to capture `steps`, given as (name, facts). At most `limit` sets of graphs are kept."""
        self._whole, self._steps, self._device, self._limit, self._notes = whole, steps, device, limit, notes
        self._pool, self._placement = _pools.setdefault(device, Pool()), Placement(whole.written)
        self._chains: dict[Any, list[_Chain]] = {}  # by size, the newest last
        self._warmed: set[tuple[Any, int]] = set()  # each size, with a thread that has run it
        self._sized: list[int] | None = None  # the inputs whose size may change
        self._last: tuple[Any, list[Any]] = (None, [])  # the last call's size and outputs, if it was not replayed
        self._uncaptured: set[int] = set()
        self._doing: Callable[[int, PieceFunction, list[Any]], Sequence[Any]] | None = None
        self._chain, self._inputs = _Chain({}, []), dict[int, int]()  # of the call under way; positions by id
        self.replays = 0
        for number, (_, facts) in enumerate(steps):
            if facts.obstacle:
                self._give_up(number, facts.obstacle)

    @property
    def captures(self) -> int:
        return sum(len(chain.captures) for chains in self._chains.values() for chain in chains)

    def call(self, run: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
        if len(self._uncaptured) == len(self._steps):
            return run(*inputs)
        pool = self._pool
        with pool.lock:
            around, self._doing = (self._doing, pool.is_in_use), None
            try:
                if pool.is_in_use or self._device.is_capturing():
                    return run(*inputs)
                pool.is_in_use = True
                return self._call(run, inputs)
            finally:
                self._doing, pool.is_in_use = around

    def step(self, number: int, function: PieceFunction, args: list[Any]) -> Sequence[Any]:
        if number in self._uncaptured or self._doing is None:
            return function(args)
        return self._doing(number, function, args)

    def _call(self, run: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
        if self._pool.outputs_in_use():
            self._note("A call ran without CUDA graphs, because an op had kept a tensor from an earlier replay")
            return run(*inputs)
        if self._sized is None:
            self._sized = [at for at, each in enumerate(inputs) if not isinstance(each, torch.nn.Parameter | float)]
        size = tuple([_size_of(inputs[at]) for at in self._sized])
        for chain in self._chains.get(size, ()):
            if [inputs[at].data_ptr() for at in chain.addresses] == list(chain.addresses.values()):
                self._last = (None, [])
                return self._run_chain(chain, self._replay_step, run, inputs)
        if self._has_grown(size, inputs):
            self._note(
                "Calls ran without CUDA graphs, because an input grows from each to the next. Use a static cache"
            )
            outputs = run(*inputs)
        else:
            outputs = self._first_calls(size, run, inputs)
        self._last = (size, [weakref.ref(each.untyped_storage()) for each in outputs if memory.address_of(each)])
        return outputs

    def _has_grown(self, size: Any, inputs: Sequence[Any]) -> bool:
        """Whether a call of a new size is given the previous call's output, as with a concatenated KV cache.

        Each length would need its own capture, and the cache would be copied in and out.
        """
        last_size, returned = self._last
        given = {id(each.untyped_storage()) for each in inputs if memory.address_of(each)}
        return size != last_size and any(id(each()) in given for each in returned)

    def _first_calls(self, size: Any, run: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
        if (size, threading.get_ident()) not in self._warmed:
            if len(self._warmed) >= _SIZES_REMEMBERED:
                self._warmed.clear()
            self._placement.remember(inputs)
            self._doing = self._warm_up_step
            outputs = run(*inputs)
            self._warmed.add((size, threading.get_ident()))
            return outputs
        staying = self._placement.choose(inputs, self._chains.get(size, [_Chain({}, [])])[-1].addresses)
        if staying is None or not self._has_room():
            return run(*inputs)
        storages = [weakref.ref(inputs[at].untyped_storage()) for at in staying]
        chain = _Chain({at: inputs[at].data_ptr() for at in staying}, storages)
        self._device.prepare_to_capture()
        outputs = self._run_chain(chain, self._capture_step, run, inputs)
        self._chains.setdefault(size, []).append(chain)
        return outputs

    def _has_room(self) -> bool:
        """Whether one more set of graphs fits the limit, after dropping those whose static inputs have been freed."""
        alive = {
            size: [x for x in all_ if all(each() is not None for each in x.storages)]
            for size, all_ in self._chains.items()
        }
        self._chains = {size: chains for size, chains in alive.items() if chains}
        if is_full := sum(map(len, self._chains.values())) >= self._limit:
            self._note(f"New sizes run without CUDA graphs, because there are {self._limit}. Raise cudagraph_max_sizes")
        return not is_full

    def _run_chain(self, chain: _Chain, doing: Any, run: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        if self._pool.last_use is not None:  # perhaps on another thread's stream
            self._device.wait("compute", self._pool.last_use)
        try:
            for at, buffer in chain.buffers.items():
                _fill(buffer, inputs[at])
            self._chain, self._doing = chain, doing
            self._inputs = {id(each): at for at, each in enumerate(inputs)} if doing == self._capture_step else {}
            return self._pool.with_owned_copies(run(*inputs))
        finally:
            self._pool.outputs_in_use()  # called to release the capture's own outputs
            self._pool.last_use = self._device.record("compute")

    def _warm_up_step(self, number: int, function: PieceFunction, args: list[Any]) -> Sequence[Any]:
        """Run a step uncaptured, to load kernels and libraries. Mark it as uncapturable if it has unsafe aliasing."""
        inputs = list(args)
        outputs = self._device.warm_up(function, args)
        given = [each for each in inputs if isinstance(each, Tensor)]
        written = [sum(isinstance(each, Tensor) for each in inputs[:at]) for at in self._steps[number][1].written]
        if set(map(memory.address_of, inputs)) & set(map(memory.address_of, outputs)) - {0}:
            self._give_up(number, "an output shares its memory with an input")
        elif tensors.overlaps(given, written):
            self._give_up(number, "an input that is written to shares its memory with another")
        return outputs

    def _capture_step(self, number: int, function: PieceFunction, args: list[Any]) -> Sequence[Any]:
        chain, spared, seen = self._chain, self._pool.outputs_in_use(), list(args)
        fixed = spared | {each().data_ptr() for each in chain.storages}  # type: ignore[union-attr]
        addresses, sizes, buffers = {}, {}, {}
        for at, each in enumerate(args):
            given_at = self._inputs.get(id(each)) if at in self._steps[number][1].lasting else None
            if given_at in chain.addresses:
                continue
            if given_at is not None and given_at not in self._whole.written and isinstance(each, Tensor):
                if given_at not in chain.buffers:
                    chain.buffers[given_at] = self._buffer(("call", given_at), each)
                    _fill(chain.buffers[given_at], each)
                seen[at] = chain.buffers[given_at]
            else:
                sizes[at] = _size_of(each)
                if memory.address_of(each) in fixed:
                    addresses[at] = each.data_ptr()
                elif isinstance(each, Tensor):
                    seen[at] = buffers[at] = self._buffer(at, each)
        try:
            outputs, replay = self._device.capture(function, seen, self._pool)
        except RuntimeError as error:
            self._give_up(number, f"its capture failed: {str(error).strip().splitlines()[0].rstrip('.')}")
            return function(args)
        chain.captures[number] = capture = _Capture(addresses, sizes, buffers, spared, Outputs(outputs), replay)
        return self._replay(number, capture, args, outputs)

    def _replay_step(self, number: int, function: PieceFunction, args: list[Any]) -> Sequence[Any]:
        """Replay a step, or run it uncaptured if an op between steps has changed its inputs or kept an output."""
        capture = self._chain.captures.get(number)
        if (
            capture is None
            or not self._pool.outputs_in_use() <= capture.spared
            or [args[at].data_ptr() for at in capture.addresses] != list(capture.addresses.values())
            or [_size_of(args[at]) for at in capture.sizes] != list(capture.sizes.values())
        ):
            return function(args)
        return self._replay(number, capture, args)

    def _replay(self, number: int, capture: _Capture, args: list[Any], owners: Any = None) -> Sequence[Any]:
        for at, buffer in capture.buffers.items():
            _fill(buffer, args[at])
        capture.replay()
        for at in self._steps[number][1].written:
            if at in capture.buffers:
                with torch.no_grad():
                    tensors.unbroadcast(args[at]).copy_(tensors.unbroadcast(capture.buffers[at]))
            else:
                generated.increment_version([args[at]])
        self.replays += 1
        args.clear()
        return self._pool.borrow(capture.outputs, owners)

    def _buffer(self, place: Any, like: Tensor) -> Tensor:
        """A static input buffer laid out like `like`. All captures share them, since only one call runs at a time."""
        key = (place, tensors.span(like), like.dtype)
        with torch.inference_mode(False):  # a later call may be made outside it
            if key not in self._pool.buffers:
                self._pool.buffers[key] = self._device.allocate(*key[1:])
            return Layout.of(like, offset=0).over(self._pool.buffers[key].untyped_storage())

    def _give_up(self, number: int, why: str) -> None:
        self._uncaptured.add(number)
        self._note(f"{self._steps[number][0]} runs without a CUDA graph, because {why}")

    def _note(self, what: str) -> None:
        if (note := f"{what}.") not in self._notes:
            self._notes.append(note)


def _fill(buffer: Tensor, value: Tensor) -> None:
    tensors.copy_elements(buffer, value.detach() if value.requires_grad else value)


def _size_of(value: Any) -> Any:
    """The part of an input that must match for a replay: a plain tensor's shape and strides, or any other value.

    Other tensors give None, since a step that takes one is never captured.
    """
    if not isinstance(value, Tensor):
        return value
    return (value.shape, value.stride()) if tensors.has_memory(value) else None
