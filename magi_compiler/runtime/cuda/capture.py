"""Capturing the segments of a joined plan (`segments.py`) as CUDA graphs."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import generated, memory
from magi_compiler.kernels.cuda.cubins import OneLaunch
from magi_compiler.runtime import integers, plan
from magi_compiler.runtime.cuda import driver
from magi_compiler.runtime.cuda.pool import Layout
from magi_compiler.runtime.cuda.segments import Segments, Way
from magi_compiler.runtime.plan import Step, Value
from magi_compiler.runtime.plan_runner import LoadedPlan

_SCRATCH_BYTES = 2**20  # after an updated site's result. Attention needs more of it as the keys grow


class PlanCapture:
    """Captures the segments of one plan as CUDA graphs, without running any kernel.

    The caller must make `stream` current, and direct allocations to a graph pool. Each static buffer is freed after its
    last step, so that later ones reuse its memory. `static` keeps a non-owning tensor at each buffer's address.
    """

    def __init__(self, loaded: LoadedPlan, segments: Segments, inputs: Sequence[Any], stream: int) -> None:
        self.loaded, self.segments, self._stream = loaded, segments, stream
        self._launches = one_launches(loaded)
        self.registers = integers.evaluate(loaded.plan.integers, inputs)
        self.graphs: dict[int, driver.CudaGraph] = {}  # by the first step
        self.updaters: dict[int, Callable[..., Any]] = {}  # by step. Each takes its operands, as the step's callee does
        self.static: dict[int, Tensor] = dict(enumerate(loaded.constants, len(inputs)))
        self.buffers: list[Tensor] = []  # the static tensors that lie in the pool
        self._objects = dict(enumerate([*inputs, *loaded.constants]))
        for is_segment, numbers in segments.runs:
            graph = self.graphs.setdefault(numbers[0], driver.CudaGraph()) if is_segment else None
            with graph.capturing(stream) if graph else nullcontext():
                for number in numbers:
                    self._visit(number, graph)
        self._visit(len(segments.ways), None)
        self._objects.clear()

    def view(self, value: Value, base: Tensor) -> Tensor:
        if value.kind == plan.WHOLE:
            return base
        return generated.reinterpret_tensor(base, *self._layout(value), self.registers[value.number])  # type: ignore[no-any-return]

    def _layout(self, value: Value) -> list[tuple[int, ...]]:
        return [tuple(self.registers[register] for register in each) for each in (value.sizes, value.strides)]

    @torch.no_grad()
    def _visit(self, number: int, graph: driver.CudaGraph | None) -> None:
        steps, segments = self.loaded.plan, self.segments
        step, (callee, *rest) = steps.steps[number], self.loaded.callees[number]
        way = segments.ways[number] if graph else Way.DIRECT
        results = [steps.values[index].storage for index in step.results]
        storages = dict.fromkeys(each.storage for each in segments.values_of(step) if each.kind >= plan.WHOLE)
        for storage in storages:
            is_made_by_step = way is Way.CAPTURED and storage in results
            if storage in segments.static and storage not in self.static and not is_made_by_step:
                self._allocate(storage, _SCRATCH_BYTES if way is Way.UPDATED and storage in results else 0)
        if graph and way is Way.UPDATED and step.kind == plan.SITE:
            node = _SiteNode(rest[1], self._launches[number], graph, self._stream, self.static[results[0]])
            self.updaters[number] = functools.partial(rest[0], node.update)
        elif graph and way is Way.UPDATED:
            make_node = functools.partial(driver.KernelNode, graph, self._stream)
            self.updaters[number] = callee.launching_through(lambda *cubin: make_node(*cubin).update)
        elif way is Way.CAPTURED:
            operands = [self._operand(steps.values[index]) for index in step.operands]
            with generated.WRAPPER_NAMES["autocast_disabled"]():  # the glue may turn it off before this step
                found = callee.run(*operands, stream=self._stream) if step.kind == plan.KERNEL else callee(*operands)
            for storage, each in zip(results, _unpacked(step, found), strict=False):
                if storage in segments.static:
                    self._keep(storage, each)
        for storage in storages:
            if segments.lives[storage][1] == number:
                self._objects.pop(storage, None)

    def _allocate(self, storage: int, spare_bytes: int) -> None:
        dtype = getattr(torch, self.loaded.plan.storages[storage].dtype or "")
        like = torch.empty_strided(*self._layout(self.segments.layout_of(storage)), dtype=dtype, device="meta")
        # In deterministic mode `torch.empty` would fill the block at once, while another graph may be using it.
        block = self.loaded.empty((tensors.span(like) * dtype.itemsize + spare_bytes,), (1,), torch.uint8)
        self._keep(storage, Layout.of(like).over(block.untyped_storage()))

    def _keep(self, storage: int, tensor: Tensor) -> None:
        owner = tensor.untyped_storage()
        with torch.inference_mode(False):  # a later call may be made outside it
            borrowed = memory.borrowed(owner.data_ptr(), tensor.device, owner.nbytes(), memory_owner=None)
            self._objects[storage], self.static[storage] = tensor, Layout.of(tensor).over(borrowed)
        self.buffers.append(self.static[storage])

    def _operand(self, value: Value) -> Any:
        if value.kind < plan.WHOLE:
            return None if value.kind == plan.NOTHING else self.registers[value.number]
        return self.view(value, self._objects[value.storage])


def returns_one(step: Step) -> bool:
    """Whether the step's callee returns its result itself, and not in a sequence."""
    return step.kind == plan.SITE and len(step.results) == 1


def _unpacked(step: Step, found: Any) -> Sequence[Any]:
    return [found] if returns_one(step) else found if step.results else ()


def one_launches(loaded: LoadedPlan) -> dict[int, OneLaunch]:
    """Find the call sites whose most recently chosen kernel is a single launch. Returns that launch, by step."""
    sites = ((at, loaded.callees[at][2]) for at, step in enumerate(loaded.plan.steps) if step.kind == plan.SITE)
    latest = {at: next(reversed(site.by_geometry.values()), None) for at, site in sites}
    return {at: function.one_launch for at, function in latest.items() if hasattr(function, "one_launch")}  # type: ignore[union-attr]


class _SiteNode:
    """A CUDA graph's kernel node for an autotuned call, such as attention. It writes to a static buffer."""

    def __init__(self, site: Any, found: OneLaunch, graph: driver.CudaGraph, stream: int, result: Tensor) -> None:
        self._function_for, self._build, self._result = site.function_for, found.launcher.build, result
        *_, types, scratch = found.launcher.cubin
        self._node = driver.KernelNode(graph, stream, found.launcher.load(), types, scratch)
        self._pointers = [at for at, letter in enumerate(types) if letter == "O"]
        self._allocate = functools.lru_cache(maxsize=4)(functools.partial(_in_place_of, result))

    def update(self, *operands: Any) -> bool:
        """Set the node's arguments. Returns False if these operands need another kernel or a larger result buffer."""
        found = getattr(self._function_for(*operands), "one_launch", None)
        if found is None or found.launcher.build != self._build:
            return False
        result = found.function(self._allocate, self._launch, *operands)
        return result is not None and result.data_ptr() == self._result.data_ptr()

    def _launch(self, x: int, y: int, z: int, *given: Any) -> None:
        arguments = list(given)
        for at in self._pointers:
            arguments[at] = arguments[at].data_ptr()
        self._node.update(x, y, z, None, *arguments)


def _in_place_of(result: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor of this layout that starts where `result` does, or a meta tensor if there is no room for it."""
    wanted = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    fits = tensors.span(wanted) * dtype.itemsize <= result.untyped_storage().nbytes()
    return Layout.of(wanted).over(result.untyped_storage()) if fits else wanted
