"""Deciding where each buffer of a plan lies, and when it is made and freed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from magi_compiler.backends.inductor.lower.integers import Integers
from magi_compiler.runtime import plan
from magi_compiler.runtime.plan import Plan, Step, Value

_ALIGNMENT = 64
# Between slots. Buffers whose sizes are powers of two would otherwise compete for the same sets of the caches.
_GAP = 5 * _ALIGNMENT


@dataclass
class _Slot:
    """A part of the arena, for buffers that are never alive together. It is as large as the largest in each call."""

    storages: list[int]
    typical_bytes: int
    last_step: int


def place_buffers(draft: Plan, integers: Integers, allocates_early: bool) -> Plan:
    """Finish a plan by placing its buffers. With `allocates_early`, a run of native steps starts with its allocations.

    Buffers that escape become tensors, since the caller or an unknown op may keep them, and so do those on a GPU. The
    others share the arena.
    """
    kept = _lives([step for step in draft.steps if step.keeps], draft.values)
    buffers = {number: each for number, each in enumerate(draft.storages) if each.layout >= 0}
    tensors = {number for number, each in buffers.items() if number in kept or each.device != "cpu"}
    lives = _lives(draft.steps, draft.values)
    storages, steps = list(draft.storages), [step._replace(allocates=[], frees=[]) for step in draft.steps]
    for storage in range(len(storages)):
        first, last = lives.get(storage, (0, 0))
        steps[last] = steps[last]._replace(frees=[*steps[last].frees, storage])
        if storage in tensors and storage in lives:
            start = _start_of_native_run(steps, first) if allocates_early else first
            steps[start] = steps[start]._replace(allocates=[*steps[start].allocates, buffers[storage].layout])
    typical = {each: integers.typical[storages[each].bytes] for each in lives if each in buffers}
    slots = _slots({each: size for each, size in typical.items() if each not in tensors}, lives)
    end = integers.constant(0)
    for slot in slots:
        for storage in slot.storages:
            storages[storage] = storages[storage]._replace(place=end)
        size = integers.fold(plan.MAXIMUM, dict.fromkeys(storages[each].bytes for each in slot.storages))
        end = integers.apply(plan.ADD, end, _padded(size, integers))
    work = integers.total(each.bytes for each in storages if each.is_addressed)
    return draft._replace(
        integers=integers.arithmetic, storages=storages, steps=steps, arena_bytes=end if slots else -1, work=work
    )


def _lives(steps: Sequence[Step], values: Sequence[Value]) -> dict[int, tuple[int, int]]:
    """The first and the last step that uses each storage, in the order of the first."""
    lives: dict[int, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for value in (values[index] for index in (*step.operands, *step.results)):
            if value.kind in (plan.WHOLE, plan.VIEW):
                lives[value.storage] = (lives.get(value.storage, (number,))[0], number)
    return lives


def _start_of_native_run(steps: Sequence[Step], step: int) -> int:
    """The first step of this run of native steps. Tensors are allocated there, where the runner still holds the GIL."""
    while step > 0 and steps[step - 1].kind != plan.PYTHON:
        step -= 1
    return step


def _slots(typical_bytes: Mapping[int, int], lives: Mapping[int, tuple[int, int]]) -> list[_Slot]:
    """Assign buffers to arena slots. Each takes the free slot nearest in size, and of those the most recently used."""
    slots: list[_Slot] = []
    for storage, size in typical_bytes.items():
        first, last = lives[storage]
        free = [slot for slot in slots if slot.last_step < first]
        if not free:
            slots.append(_Slot([storage], size, last))
            continue
        slot = min(free, key=lambda slot: (abs(slot.typical_bytes - size), -slot.last_step))
        slot.storages.append(storage)
        slot.typical_bytes, slot.last_step = max(slot.typical_bytes, size), last
    return slots


def _padded(size: int, integers: Integers) -> int:
    alignment = integers.constant(_ALIGNMENT)
    beyond = integers.apply(plan.ADD, size, integers.constant(_GAP + _ALIGNMENT - 1))
    return integers.apply(plan.MULTIPLY, integers.apply(plan.FLOOR_DIVIDE, beyond, alignment), alignment)
