"""Deciding which steps of a joined plan go into CUDA graphs. Nothing here touches a device.

An input is *steady* if it is the same from call to call: an integer's value, or a tensor's address. A buffer is
*static* if it has a fixed address in the graphs' memory pool. Its size must be fixed, and no user's code may see it.
Each step then runs in one of three ways:

| Way | For | On each call |
|---|---|---|
| Captured | A kernel or a library call whose operands are all steady or static | Nothing |
| Updated | One launch of a cubin on other operands, such as a growing KV cache | Its arguments are set |
| Direct | All else, such as a library call on changing sizes, or a user's op | It is called, between two replays |

A *segment* is a run of captured and updated steps, and becomes one graph. An idle GPU waits for the first updates,
so a long run is cut: the host then updates the rest while the GPU works.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch

from magi_compiler.runtime import integers, plan, plan_memory
from magi_compiler.runtime.plan import Plan, Step, Value

_FIRST_UPDATES, _GROWTH = 16, 3  # the most updates in a run's first segment, and the factor for each next one


class Way(Enum):
    CAPTURED = auto()
    UPDATED = auto()
    DIRECT = auto()
    ON_HOST = auto()  # it only raises version counters, so it need not end a segment


class Segments:
    """The division of a plan's steps into CUDA graphs and direct calls, for one set of unchanging (`steady`) inputs.

    `sizes` has the positions of the integer inputs. `launches` has the call-site steps that are a single kernel launch.
    """

    def __init__(
        self, joined: Plan, sizes: Collection[int], steady: Collection[int], launches: Collection[int]
    ) -> None:
        self._launches = launches
        self.plan, self._integers, self._steady = joined, sizes, frozenset(steady)
        self.lives = plan_memory.lives_of(joined.steps, joined.values)
        self._sources: list[frozenset[int]] = []  # the inputs that each register is computed from
        for op, left, right in joined.integers:
            if op in (plan.CONSTANT, plan.INPUT):
                self._sources.append(frozenset([left] if op == plan.INPUT else []))
            else:
                self._sources.append(self._sources[left] | self._sources[right])
        self._kept = set(plan_memory.lives_of([step for step in joined.steps[:-1] if step.keeps], joined.values))
        self.static: set[int] = set(range(joined.inputs, joined.inputs + len(joined.constants)))
        self.static -= self._kept
        self.ways = [self._way(number, step) for number, step in enumerate(joined.steps[:-1])]
        self.runs: list[tuple[bool, list[int]]] = []  # the steps' numbers, each run with whether it is a segment
        for numbers in self._runs():
            self.runs.append((is_segment := any(self.ways[each] is Way.CAPTURED for each in numbers), numbers))
            for number in (each for each in numbers if self.ways[each] is Way.UPDATED and not is_segment):
                self.ways[number] = Way.DIRECT

    def _runs(self) -> Iterator[list[int]]:
        for _, numbers in itertools.groupby(range(len(self.ways)), lambda number: self.ways[number] is Way.DIRECT):
            run, updates, most = list[int](), 0, _FIRST_UPDATES
            for number in numbers:
                if (updates := updates + (self.ways[number] is Way.UPDATED)) > most:
                    yield run
                    run, updates, most = [], 1, most * _GROWTH
                run.append(number)
            yield run

    def assumed(self, steps: Iterable[int]) -> set[int]:
        """The positions of the inputs that are baked into these steps' CUDA graphs or static buffers."""
        found: set[int] = set()
        for number in steps:
            for value in self.values_of(self.plan.steps[number]):
                if self.ways[number] is Way.CAPTURED:
                    found |= self._sources_of(value)
                if value.kind >= plan.WHOLE and value.storage in self.static:
                    found |= self._sources_of(self.layout_of(value.storage))
        return found

    def pays(self) -> bool:
        """Whether replaying saves more launches than it adds and, if sizes vary, at least half of them."""
        captured, returned = self.ways.count(Way.CAPTURED), self.values_of(self.plan.steps[-1])
        made = (step.results for step, way in zip(self.plan.steps, self.ways, strict=False) if way is Way.DIRECT)
        copied = [*returned, *(self.plan.values[index] for results in made for index in results)]
        added = sum(is_segment for is_segment, _ in self.runs) + len({x.storage for x in copied} & self.static)
        launches = len(self.ways) - self.ways.count(Way.ON_HOST)
        return captured > added and (self._steady.issuperset(self._integers) or 2 * captured >= launches)

    def peak_bytes(self, inputs: Sequence[Any]) -> int:
        """The most memory that the static buffers take at once, in a call with these inputs."""
        registers, changes = integers.evaluate(self.plan.integers, inputs), [0] * (len(self.plan.steps) + 1)
        for storage in self.static & self.lives.keys():
            (first, last), dtype = self.lives[storage], self.plan.storages[storage].dtype
            elements = math.prod(registers[each] for each in self.layout_of(storage).sizes)
            changes[first] += (size := elements * getattr(torch, dtype or "uint8").itemsize)
            changes[last + 1] -= size
        return max(itertools.accumulate(changes))

    def values_of(self, step: Step) -> Iterator[Value]:
        return (self.plan.values[index] for index in (*step.operands, *step.results))

    def layout_of(self, storage: int) -> Value:
        """Find the `Value` that gives the sizes and strides of a storage, which is a buffer or a step's result."""
        if (index := self.plan.storages[storage].layout) >= 0:
            return self.plan.values[index]
        first = self.plan.steps[self.lives[storage][0]]
        results = (self.plan.values[index] for index in first.results)
        return next((each for each in results if each.storage == storage), Value(plan.NOTHING, storage, 0))

    def is_fixed(self, value: Value) -> bool:
        """Whether a value's sizes and offset are the same on every call, as is its address if it is in an input."""
        return self._sources_of(value) <= self._steady

    def _sources_of(self, value: Value) -> set[int]:
        if value.kind == plan.NOTHING:
            return set()
        found = set[int]().union(*(self._sources[each] for each in (value.number, *value.sizes, *value.strides)))
        return found | {value.storage} if value.kind >= plan.WHOLE and value.storage < self.plan.inputs else found

    def _way(self, number: int, step: Step) -> Way:
        """Decide whether a step is captured, updated or called directly, and which of its new buffers are static."""
        if step.kind == plan.GLUE and not step.keeps:
            return Way.ON_HOST
        operands = [self.plan.values[index] for index in step.operands]
        storages = {each.storage for each in operands if each.kind >= plan.WHOLE}
        new = {each for each in storages if self.lives[each][0] == number and self.plan.storages[each].layout >= 0}
        self.static.update(filter(self._may_be_static, new))
        if step.keeps:
            return Way.DIRECT
        results = [self.plan.values[index].storage for index in step.results]
        used = [each for each in results if self.lives[each][1] > number]
        has_static_results = all(map(self._may_be_static, used))
        is_in_place = all(x in self.static or (x < self.plan.inputs and x not in self._kept) for x in storages)
        if is_in_place and has_static_results and all(map(self.is_fixed, operands)):
            self.static.update(used)
            return Way.CAPTURED
        # These results are copied to static buffers. Two of a Python step's could be one tensor, and then must stay so.
        if has_static_results and (step.kind == plan.SITE or len(used) == 1):
            self.static.update(used)
        is_launch = step.kind == plan.KERNEL or (number in self._launches and len(results) == 1)
        are_described = all(each in self._integers or self.plan.storages[each].dtype for each in storages)
        # An updated step allocates nothing, or all the buffers of a segment would have to exist at once.
        return Way.UPDATED if is_launch and are_described and self.static >= {*new, *results} else Way.DIRECT

    def _may_be_static(self, storage: int) -> bool:
        is_tensor = self.plan.storages[storage].dtype is not None
        return is_tensor and storage not in self._kept and self.is_fixed(self.layout_of(storage))
