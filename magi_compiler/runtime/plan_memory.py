"""Deciding where each buffer of a plan lies: in a tensor of its own, or in the arena, a call's scratch memory."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from magi_compiler.runtime import plan
from magi_compiler.runtime.integers import Integers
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


def place_buffers(draft: Plan, integers: Integers, reserved: Sequence[int] = (), limit: int | None = None) -> Plan:
    """Finish a plan by giving its intermediate buffers offsets in the arena, the call's scratch memory.

    `reserved` has registers with byte counts. The new offsets start after the largest of them.

    A buffer stays a tensor of its own if it is on a GPU, or if the caller or an unknown op may keep it. So does one
    that has `limit` bytes or more in a call.
    """
    kept = lives_of([step for step in draft.steps if step.keeps], draft.values)
    lives, storages = lives_of(draft.steps, draft.values), list(draft.storages)
    typical = {
        number: integers.typical[each.bytes]
        for number in lives
        if (each := storages[number]).layout >= 0 and each.place < 0 and each.device == "cpu" and number not in kept
    }
    slots = _slots(typical, lives)
    end = functools.reduce(integers.larger, dict.fromkeys(reserved), integers.constant(0))
    for slot in slots:
        sizes = []
        for storage in slot.storages:
            size, place = storages[storage].bytes, end
            if limit is not None:
                size, place = _unless_large(size, place, limit, integers)
            storages[storage] = storages[storage]._replace(place=place)
            sizes.append(size)
        size = integers.fold(plan.MAXIMUM, dict.fromkeys(sizes))
        end = integers.apply(plan.ADD, end, _padded(size, integers))
    return draft._replace(integers=integers.arithmetic, storages=storages, arena_bytes=end if slots or reserved else -1)


def lives_of(steps: Sequence[Step], values: Sequence[Value]) -> dict[int, tuple[int, int]]:
    """Map each storage to the first and last step that uses it, in order of first use."""
    lives: dict[int, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for value in (values[index] for index in (*step.operands, *step.results)):
            if value.kind in (plan.WHOLE, plan.VIEW):
                lives[value.storage] = (lives.get(value.storage, (number,))[0], number)
    return lives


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


def _unless_large(size: int, place: int, limit: int, integers: Integers) -> tuple[int, int]:
    """Return registers equal to a buffer's `size` and `place`, or to 0 and -1 when the size reaches `limit`."""
    one = integers.constant(1)
    is_large = integers.apply(plan.MINIMUM, one, integers.apply(plan.FLOOR_DIVIDE, size, integers.constant(limit)))
    is_small = integers.difference(one, is_large)
    place = integers.difference(integers.apply(plan.MULTIPLY, is_small, place), is_large)
    return integers.apply(plan.MULTIPLY, is_small, size), place


def _padded(size: int, integers: Integers) -> int:
    alignment = integers.constant(_ALIGNMENT)
    beyond = integers.apply(plan.ADD, size, integers.constant(_GAP + _ALIGNMENT - 1))
    return integers.apply(plan.MULTIPLY, integers.apply(plan.FLOOR_DIVIDE, beyond, alignment), alignment)
