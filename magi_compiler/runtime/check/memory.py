"""Checking that there is enough free memory to run a subgraph op by op, which takes more than its compiled code."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from magi_compiler.guards.steps.shapes import SHAPE_NAMES
from magi_compiler.runtime.program import Baseline

_ALWAYS_FREE = 2**26
_LIMITS = (  # a cgroup's limit, its statistics, and the one among them that cannot be reclaimed: version 2, and 1
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def require_room(baseline: Baseline, args: Sequence[Any], is_converted: bool = False) -> None:
    """Raise MemoryError unless an op-by-op run fits in half of the free memory.

    With `is_converted`, the run is assumed to be in float64, on copies of the operands.
    """
    sizes = {f"t{at}": size for at, size in enumerate(args[: baseline.symbols])}
    needed = eval(baseline.working_bytes, {**SHAPE_NAMES, **sizes})
    operands = [each for each in args if isinstance(each, torch.Tensor)]
    if is_converted:
        narrowest = min((each.itemsize for each in operands if each.is_floating_point()), default=8)
        needed = needed * 8 // narrowest + 8 * sum(each.numel() for each in operands)
    if needed > _ALWAYS_FREE and any(2 * needed > free_bytes(device) for device in {x.device for x in operands}):
        raise MemoryError


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(_free_on_host(), default=math.inf)


def _free_on_host() -> Iterator[int]:
    """Yield the free bytes of the machine and of this cgroup. Exceeding either gets the process killed."""
    with suppress(OSError, KeyError):
        yield _table("/proc/meminfo")["MemAvailable:"] * 1024
    for limit, statistics, used in _LIMITS:
        with suppress(OSError, KeyError, ValueError):  # the limit may read "max"
            yield int(Path(limit).read_text()) - _table(statistics)[used]


def _table(path: str) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, Path(path).read_text().splitlines())}
