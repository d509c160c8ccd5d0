"""`CudaGraphMode.AUTO`: deciding when to capture a program's calls as CUDA graphs, and which capture to replay.

Calls are first timed and recorded, to learn whether they are host-bound, and which inputs are *steady*: the same
integer or address each time. The subgraphs' plans are then joined, divided into segments (`segments.py`) and captured
(`capture.py`). A call that fits no capture runs without CUDA graphs.
"""

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from magi_compiler import tensors, waits
from magi_compiler._torch import cuda_launch
from magi_compiler._torch.state import dispatch_mode_count
from magi_compiler.errors import first_line
from magi_compiler.runtime import garbage, plan_runner
from magi_compiler.runtime.check.gate import Gate
from magi_compiler.runtime.cuda import driver, stream_pools
from magi_compiler.runtime.cuda.stream_pools import StreamPool
from magi_compiler.runtime.failures import IS_REPEATABLE
from magi_compiler.runtime.program import Glue
from magi_compiler.runtime.script import CallPiece

if TYPE_CHECKING:
    from magi_compiler.runtime.cuda.replay import Replay
    from magi_compiler.runtime.cuda.segments import Segments

HOST_SHARE = 1 / 3  # a call is host-bound from this ratio of host time to GPU time, as the caller has work too
_WATCHED_CALLS = 32  # in a row without a capture. A pause follows, twice as long as the one before
_LONGEST_PAUSE = 4096
_MOST_DIVISIONS = 64  # one for each set of steady inputs
_CAPTURES_PER_SIZE = 4  # on average, counting those that have been dropped with their weights


class _Call(NamedTuple):
    """The sizes, addresses and timing of one uncaptured call."""

    place: tuple[Any, ...]  # its stream, its thread and the addresses of its weights
    sizes: tuple[int, ...]
    tensors: dict[int, tuple["weakref.ref[Any]", int]]  # the storage and the address of each other tensor, by position
    timing: list[Any]  # the events at its start and its end, and the host's seconds

    def is_host_bound(self) -> bool | None:
        """Whether launch overhead on the host limited the call's speed. None while the GPU has not finished it."""
        start, end, seconds = self.timing
        with driver.beside_other_captures():
            return seconds >= HOST_SHARE * start.elapsed_time(end) / 1e3 if end.query() else None


class _Captured(NamedTuple):
    replay: "Replay"
    graphs: int
    pool: StreamPool
    assumed: dict[int, int]  # the values of the integers, and the addresses of the tensors, that are built into it
    storages: list["weakref.ref[Any]"]  # of those tensors


class AutoGraphs:
    """Runs a compiled graph's function, `usual`, as CUDA graphs wherever that is faster and behaves the same.

    If the caller has deferred a wait for the GPU (`waits.py`), that wait runs just before the first replay.
    """

    def __init__(
        self, glue: Glue, usual: Callable[..., Any], gate: Gate, limit: int, note: Callable[[str], None]
    ) -> None:
        self._glue, self._usual, self._limit, self._note = glue, usual, limit, note
        self._gated, self._passed = gate.condition
        self._index = torch.device(glue.device).index
        self._stream = functools.partial(cuda_launch.wrapper_names()[cuda_launch.GETS_STREAM], self._index)
        self._captured: dict[int, list[_Captured]] = {}  # by stream
        self._watching = threading.Lock()
        self._calls: collections.deque[_Call] = collections.deque(maxlen=_WATCHED_CALLS)
        self._moved: set[int] = set()  # the inputs, other than weights, that have not stayed where a capture had them
        self._segments: dict[Any, Segments | None] = {}  # by their arguments. None if graphs would not be faster
        self._joined: Any = None
        self._has_users_code, self._updates_sites = False, True
        self._attempts_left = limit * _CAPTURES_PER_SIZE
        self._watched, self._pause, self._next_pause = 0, 0, _WATCHED_CALLS
        self.replays = 0

    @property
    def captures(self) -> int:
        return sum(each.graphs for captured in self._captured.values() for each in captured)

    def run(self, *inputs: Any) -> Any:
        if self._captured and self._may_replay(inputs) and (outputs := self._replay(inputs)) is not None:
            return outputs
        waits.settle()
        if self._pause > 0:
            self._pause -= 1
        elif self._attempts_left > 0 and self._may_replay(inputs) and self._watching.acquire(blocking=False):
            try:
                return self._watch(inputs)
            finally:
                self._watching.release()
        return self._usual(*inputs)

    def _may_replay(self, inputs: Sequence[Any]) -> bool:
        """Whether these sizes have been compared with eager, and no dispatch mode or outer capture must see the ops."""
        if self._passed is not None and tuple([inputs[at].bit_length() for at in self._gated]) not in self._passed:
            return False
        with torch.cuda.device(self._index):
            return not (dispatch_mode_count() or torch.cuda.is_current_stream_capturing())

    def _replay(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """Replay the first capture that fits the inputs. Returns None if none fits, or their memory pool is in use."""
        if not (captured := self._captured.get(self._stream())):
            return None
        if self._has_users_code and torch.cuda.current_device() != self._index:  # that code must see the caller's
            return None
        if (pool := captured[0].pool).is_contended:  # a replay would otherwise hold the lock while it waits
            waits.settle()
        if not pool.lock.acquire(blocking=False):
            pool.is_contended = True
            return None
        try:
            with torch.cuda.device(self._index):
                torch.cuda.set_device(self._index)  # which gives a new thread a CUDA context
                for each in captured:
                    if (outputs := each.replay(inputs)) is not None:
                        self.replays += each.graphs
                        return outputs
        finally:
            pool.lock.release()
        return None

    # Watching

    def _watch(self, inputs: Sequence[Any]) -> Any:
        """Capture this call if earlier ones show that it pays. Otherwise run it as usual, and time it."""
        call = self._describe(inputs)
        with torch.cuda.device(self._index):
            is_captured = self._capture_if_it_pays(call, inputs)
        if is_captured and (outputs := self._replay(inputs)) is not None:
            return outputs
        if (watched := self._watched + 1) >= _WATCHED_CALLS:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
        self._watched, stream = watched % _WATCHED_CALLS, torch.cuda.current_stream(self._index)
        start, started = stream.record_event(torch.cuda.Event(enable_timing=True)), time.perf_counter()
        outputs = self._usual(*inputs)
        seconds = time.perf_counter() - started
        call.timing.extend((start, stream.record_event(torch.cuda.Event(enable_timing=True)), seconds))
        self._calls.appendleft(call)
        return outputs

    def _describe(self, inputs: Sequence[Any]) -> _Call:
        weights, sizes, others = [], [], {}
        for position, each in enumerate(inputs):
            if type(each) is int:
                sizes.append(each)
            elif type(each) is torch.nn.Parameter and tensors.has_memory(each):
                weights.append(each.data_ptr())
            elif tensors.has_memory(each):
                others[position] = (weakref.ref(each.untyped_storage()), each.data_ptr())
        return _Call((self._stream(), threading.get_ident(), *weights), tuple(sizes), others, [])

    def _capture_if_it_pays(self, call: _Call, inputs: Sequence[Any]) -> bool:
        """Capture the call if earlier ones were host-bound and enough inputs are unchanged. Returns whether it did.

        The call is compared with the two before it, and failing that with the last two of the same sizes.
        """
        alike = [each for each in self._calls if each.place == call.place]
        for earlier in (alike, [each for each in alike if each.sizes == call.sizes]):
            verdicts = (each.is_host_bound() for each in earlier)
            if len(earlier) < 2 or not next((each for each in verdicts if each is not None), False):
                continue
            if (segments := self._divide(self._steady(call, earlier[:2], inputs), inputs)) is not None:
                return self._capture(segments, inputs)
        return False

    def _steady(self, call: _Call, earlier: list[_Call], inputs: Sequence[Any]) -> frozenset[int]:
        for captured in self._captured.get(call.place[0], ()):
            self._moved.update(at for at, (_, now) in call.tensors.items() if captured.assumed.get(at, now) != now)
        integers = [at for at, each in enumerate(inputs) if type(each) is int]
        sizes = zip(integers, call.sizes, *(each.sizes for each in earlier), strict=False)
        same = (at for at, tensor in call.tensors.items() if all(each.tensors.get(at) == tensor for each in earlier))
        weights = (at for at, each in enumerate(inputs) if type(each) is torch.nn.Parameter)
        return frozenset([*weights, *(at for at, *values in sizes if len(set(values)) == 1), *set(same) - self._moved])

    # Capturing

    def _divide(self, steady: frozenset[int], inputs: Sequence[Any]) -> "Segments | None":
        from magi_compiler.runtime.cuda.capture import one_launches
        from magi_compiler.runtime.cuda.segments import Segments
        from magi_compiler.runtime.joined_plan import join

        if self._joined is None:
            with garbage.uncollected():
                self._joined = join(self._glue.script, self._usual.__globals__, inputs, self._plan_of)
        if self._joined is None or len(self._segments) >= _MOST_DIVISIONS:
            self._attempts_left = 0
            return None
        key = (steady, frozenset(one_launches(self._joined[0]) if self._updates_sites else ()))
        if key not in self._segments:
            segments = Segments(self._joined[0].plan, {at for at, x in enumerate(inputs) if type(x) is int}, *key)
            self._segments[key] = segments if segments.pays() else None
        return self._segments[key]

    def _plan_of(self, call: CallPiece) -> plan_runner.LoadedPlan | None:
        plan_on = getattr(self._usual.__globals__[f"piece{call.call}"], "plan_on", None)
        return None if plan_on is None or self._glue.calls[call.call].capture.obstacle else plan_on(self._index)

    def _capture(self, segments: "Segments", inputs: Sequence[Any]) -> bool:
        from magi_compiler.runtime.cuda import replay
        from magi_compiler.runtime.cuda.capture import PlanCapture

        (loaded, zeros), stream = self._joined, self._stream()
        assumed = replay.identities(inputs, segments.assumed(range(len(segments.ways))))
        if not self._has_room() or any(each.assumed == assumed for each in self._captured.get(stream, ())):
            return False
        is_misaligned = any(inputs[at].data_ptr() % cuda_launch.ALIGNMENT for at in loaded.aligned)
        if is_misaligned or segments.peak_bytes(inputs) > stream_pools.MOST_BYTES:
            return False
        pool = stream_pools.pool_for(self._index, stream)
        try:
            with garbage.uncollected(), pool.allocating() as side_stream:
                if side_stream is None:
                    return False
                self._attempts_left -= 1
                capture = PlanCapture(loaded, segments, inputs, side_stream)
            pool.check(capture.buffers)
        except Exception as error:
            self._attempts_left = 0
            self._note(f"Calls run without new CUDA graphs, because a capture failed: {first_line(error)}.")
            return False
        names = {"stream": self._stream, "unfit": self._call_sites_directly, IS_REPEATABLE: self._glue.is_repeatable}
        storages = [weakref.ref(inputs[at].untyped_storage()) for at in assumed if isinstance(inputs[at], Tensor)]
        captured = _Captured(
            replay.function(capture, zeros, inputs, names), len(capture.graphs), pool, assumed, storages
        )
        self._has_users_code = any(step.keeps for step in loaded.plan.steps[:-1])
        self._captured = {**self._captured, stream: [captured, *self._captured.get(stream, ())]}
        self._watched, self._next_pause = 0, _WATCHED_CALLS
        return True

    def _call_sites_directly(self) -> None:
        """Drop all captures, as autotuning has picked a kernel other than the captured one at some call site.

        Later captures do not update call sites in place, and call such sites between replays.
        """
        self._captured, self._updates_sites = {}, False

    def _has_room(self) -> bool:
        """Whether another capture fits the limit, after dropping any that reads a freed tensor in place."""
        self._captured = {
            stream: [x for x in captured if all(each() is not None for each in x.storages)]
            for stream, captured in self._captured.items()
        }
        return sum(map(len, self._captured.values())) < self._limit
