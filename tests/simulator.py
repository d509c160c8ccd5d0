"""A strict stand-in for `runtime.cuda.devices.Device`, on real CPU tensors.

Kernels run at once, in the order of the compute stream. Everything else is as late and as hostile as CUDA allows:

- A copy lands only when something waits for it, and reads its source only then.
- New and freed memory holds NaN. A copy into memory that has been freed, or for which the copy stream has not waited,
  is an error.
- A capture runs nothing. A replay reads the tensors seen at capture, and overwrites the pool's other outputs,
  except those that were in use at its capture.
- A gather of a sharded weight runs on the copy stream, and holds NaN until it is waited for.

It also keeps a clock for each stream, and counts the bytes on the device.
"""

import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from magi_compiler._torch import memory
from magi_compiler.runtime.cuda.pool import Layout


class Violation(AssertionError):
    pass


@dataclass(frozen=True)
class Event:
    stream: str
    position: int  # how much had been issued on its stream
    time: float


def poison(tensor):
    tensor.untyped_storage().fill_(255)


def address(tensor):
    return tensor.untyped_storage()._cdata


class NoHostWaits(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("called a synchronizing CUDA operation")
        return op(*args, **(kwargs or {}))


class Simulator:
    def __init__(self, where="cpu", bandwidth=1e9, weights_on_host=False):
        """With `weights_on_host`, a tensor is on the device only if it was allocated here."""
        self.where, self.bandwidth, self.weights_on_host = torch.device(where), bandwidth, weights_on_host
        self.live, self.pinned = {}, {}  # by address: (the buffer, its place among the allocations); the storage
        self.allocations = self.copy_has_waited_for = 0
        self.copies, self.landed = [], 0
        self.clock = {"compute": 0.0, "copy": 0.0}
        self.intervals = []  # (stream, start, end)
        self.bytes = self.peak_bytes = self.uploaded_bytes = 0
        self.memory = []  # (time, bytes)
        self.captured, self.capturing, self.stream = [], False, 0

    def work(self, seconds, stream="compute"):
        self.intervals.append((stream, self.clock[stream], self.clock[stream] + seconds))
        self.clock[stream] += seconds

    def compute_stream(self):
        return self.stream

    def holds(self, tensor):
        return not self.weights_on_host or address(tensor) in self.live

    def is_pinned(self, tensor):
        return address(tensor) in self.pinned

    def pin(self, tensor):
        self.pinned[address(tensor)] = tensor.untyped_storage()
        return True

    def _count(self, change):
        self.bytes += change
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        self.memory.append((self.clock["compute"], self.bytes))

    def allocate(self, count, dtype):
        buffer = torch.empty(count, dtype=dtype, device=self.where)
        self.allocations += 1
        self.live[address(buffer)] = (buffer, self.allocations)
        self._count(buffer.nbytes)
        self._poison(buffer)
        return buffer

    def _poison(self, buffer):
        if not buffer.is_meta:
            poison(buffer)

    def free(self, buffer):
        if any(address(each) == address(buffer) for each, _ in self.copies[self.landed :]):
            raise Violation("a buffer was freed while a copy into it was under way")
        del self.live[address(buffer)]
        self._count(-buffer.nbytes)
        self._poison(buffer)

    def upload(self, buffer, pinned):
        if pinned.numel() and not self.is_pinned(pinned):
            raise Violation("a copy from memory that is not pinned would block the host")
        if self.live[address(buffer)][1] > self.copy_has_waited_for:
            raise Violation("the copy stream did not wait for the kernels that last used this memory")
        self.copies.append((buffer, pinned))
        self.uploaded_bytes += buffer.nbytes
        self.work(buffer.nbytes / self.bandwidth, "copy")

    def record(self, stream, timed=False):
        return Event(stream, len(self.copies) if stream == "copy" else self.allocations, self.clock[stream])

    def wait(self, stream, event):
        self.clock[stream] = max(self.clock[stream], event.time)
        if (stream, event.stream) == ("copy", "compute"):
            self.copy_has_waited_for = max(self.copy_has_waited_for, event.position)
        while (stream, event.stream) == ("compute", "copy") and self.landed < event.position:
            (buffer, pinned), self.copies[self.landed] = self.copies[self.landed], None
            with torch.inference_mode(buffer.is_inference()):
                buffer.copy_(pinned)
            self.landed += 1

    def wait_on_host(self, event):
        self.wait("compute", event)

    def seconds(self, start, end):
        return end.time - start.time

    def is_capturing(self):
        return self.capturing

    def _run(self, function, inputs):
        self.capturing = True
        try:
            with NoHostWaits():
                return function(list(inputs))
        finally:
            self.capturing = False

    def _by_address(self, tensor):
        """Hold all memory but borrowed outputs, so that a stale address gives stale values and no crash."""
        storage = tensor.untyped_storage()
        if not hasattr(storage, "memory_owner"):
            return tensor.data
        return Layout.of(tensor).over(memory.borrowed(storage.data_ptr(), tensor.device, storage.nbytes(), None))

    def warm_up(self, function, inputs):
        return function(inputs)

    def prepare_to_capture(self):
        pass

    def capture(self, function, inputs, pool):
        seen = [self._by_address(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        storages = [each.untyped_storage() for each in seen if isinstance(each, torch.Tensor)]
        before = [storage.clone() for storage in storages]
        try:
            with torch.random.fork_rng([]):
                outputs = self._run(function, seen)
        finally:
            for storage, saved in zip(storages, before, strict=True):
                storage.copy_(saved)
        tensors, spared = [each for each in outputs if isinstance(each, torch.Tensor)], pool.outputs_in_use()
        self.captured += [(pool, tensor) for tensor in tensors]

        def poison_the_pool():
            for owner, tensor in self.captured:
                if owner is pool and tensor.untyped_storage().data_ptr() not in spared:
                    poison(tensor)

        def replay():
            poison_the_pool()
            results = [each for each in self._run(function, seen) if isinstance(each, torch.Tensor)]
            for tensor, result in zip(tensors, results, strict=True):
                tensor.untyped_storage().copy_(result.untyped_storage())

        poison_the_pool()
        return outputs, replay


class Ranks(Simulator):
    """Kernels for torch's collectives, as if every rank held the same shard."""

    def __init__(self):
        super().__init__()
        self.gathers = {}  # by address: the values, and the event at which they arrive

    def all_gather_into_tensor(self, shard, ranks, group):
        values = torch.cat([shard] * ranks)
        buffer = torch.full_like(values, torch.nan)
        self.wait("copy", self.record("compute"))
        self.work(values.nbytes / self.bandwidth, "copy")
        self.gathers[address(buffer)] = values, self.record("copy")
        self._count(values.nbytes)
        weakref.finalize(buffer.untyped_storage(), self._count, -values.nbytes)
        return buffer

    def reduce_scatter_tensor(self, whole, reduction, ranks, group):
        return whole.chunk(ranks)[0].clone()

    def wait_tensor(self, buffer):
        if address(buffer) in self.gathers:
            values, arrived = self.gathers.pop(address(buffer))
            self.wait("compute", arrived)
            buffer.untyped_storage().copy_(values.untyped_storage())
        return buffer
