"""Making Inductor's C++ kernels parallel at any sizes and thread count, whatever the traced call had."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.cpp import CppKernel, ParallelDepth
from torch._inductor.virtualized import V

from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

_LONG_LOOP = 4096  # a shorter innermost loop is left whole: collapsing it with the outer ones slows each iteration
_MOST_ASSUMED_THREADS = 8


@contextmanager
def for_all_calls() -> Iterator[None]:
    """Compile kernels for all sizes, and have them read the thread count on each call unless the user has set one."""
    settings = {"cpp.dynamic_threads": True, "cpp.threads": _likely_threads()} if config.cpp.threads < 1 else {}
    with config.patch(settings), _for_all_sizes():
        yield


def _likely_threads() -> int:
    """The thread count to choose parallel loops for. A server may warm up on one thread, fork, and then use more."""
    threads = torch.get_num_threads()
    is_fixed = config.max_autotune or config.max_autotune_gemm  # their templates are tuned for this very count
    return threads if threads > 1 or is_fixed else min(max(os.cpu_count() or 1, 2), _MOST_ASSUMED_THREADS)


@repair(SPEED, "test_only_a_loop_that_may_be_long_gets_threads")
def _for_all_sizes() -> Patches:
    yield Wrap(CppKernel, "decide_parallel_depth", _decide)


def _decide(original: Any, kernel: Any, most: Any, threads: int) -> Any:
    """Parallelise enough outer loops for any dynamic sizes. Each call still decides whether to use threads."""
    with config.patch({"cpp.dynamic_threads": False}):  # or it would parallelise every loop, even a small scatter
        chosen = original(kernel, most, threads)
    if threads == 1 or all(map(_is_static, kernel.call_ranges)) or _scatters(kernel):
        return chosen
    depth = _depth(kernel.call_ranges[most.start_depth :], most.parallel_depth, threads)
    return ParallelDepth(parallel_depth=max(depth, chosen.parallel_depth), start_depth=chosen.start_depth)


def _scatters(kernel: Any) -> bool:
    """Whether the kernel scatters. Two iterations may then write to one place, so threads would make results vary."""
    names = (name for each in getattr(kernel, "kernels", [kernel]) for name in each.store_buffer_names)
    return any(isinstance(getattr(V.graph.try_get_buffer(name), "data", None), ir.Scatter) for name in names)


def _depth(sizes: Any, most: int, threads: int) -> int:
    """The number of outer loops to collapse, so that each thread has a share even if the dynamic ones are short."""
    depth, trips = 0, 1
    for size in sizes[:most]:
        is_short_innermost = depth == len(sizes) - 1 and not (_is_static(size) and size >= _LONG_LOOP)
        if trips >= 2 * threads or (is_short_innermost and not all(map(_is_static, sizes[:depth]))):
            break
        depth, trips = depth + 1, trips * (int(size) if _is_static(size) else 1)
    return depth


def _is_static(size: Any) -> bool:
    return not getattr(size, "free_symbols", None)
