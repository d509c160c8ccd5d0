"""Timing candidates on the current GPU, by events and with a cold L2 cache.

Only the GPU's time counts. Where the host's would matter, as in decoding, the launches are replayed as a CUDA graph.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from magi_compiler.kernels.autotune import TimedCandidate

_ROUNDS = 5
_ENOUGH_SECONDS = 0.1  # after which no third round starts
_READS = 8  # of a buffer as large as the L2 cache. They take an H100 longer than the host needs to launch a candidate


def fastest(candidates: Mapping[str, Callable[[], Any]], handicaps: Mapping[str, float] | None = None) -> str:
    """The name of the candidate with the best time, times its handicap if any. Do not call this during a capture."""
    trials = {
        name: each if isinstance(each, TimedCandidate) else TimedCandidate(each) for name, each in candidates.items()
    }
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.empty(cache_bytes // 2, dtype=torch.bfloat16, device="cuda").expand(_READS, -1)
    best, started = dict.fromkeys(trials, math.inf), time.perf_counter()
    for finished in range(1, _ROUNDS + 1):
        events = {name: _timed(trial, filler) for name, trial in trials.items()}
        for name, (start, end) in events.items():
            end.synchronize()
            best[name] = min(best[name], start.elapsed_time(end) * (handicaps or {}).get(name, 1))
        if finished > 1 and time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    return min(best, key=best.__getitem__)


def _timed(trial: TimedCandidate, filler: torch.Tensor) -> tuple[Any, Any]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    trial.prepare()
    filler.amax(1)  # evicts the operands. Writing would too, but the candidate would then pay for the write-back
    start.record()
    trial.run()
    end.record()
    return start, end
