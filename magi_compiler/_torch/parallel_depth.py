"""Having Inductor share out the loops of a kernel with dynamic sizes, however small they were in the traced call."""

from contextlib import AbstractContextManager
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.cpp import CppKernel, ParallelDepth
from torch._inductor.virtualized import V

from magi_compiler._torch.patches import replaced

_LONG_LOOP = 4096  # a shorter innermost loop is left whole, as merging it with those around it slows each trip


def for_all_sizes() -> AbstractContextManager[None]:
    """The patch can go when Inductor stops choosing from size hints. Each call still decides whether to use threads."""
    original = CppKernel.decide_parallel_depth

    def decide(kernel: Any, most: Any, threads: int) -> Any:
        chosen = original(kernel, most, threads)
        if threads == 1 or all(map(_is_static, kernel.call_ranges)) or _scatters(kernel):
            return chosen
        depth = _depth(kernel.call_ranges[most.start_depth :], most.parallel_depth, threads)
        return ParallelDepth(parallel_depth=max(depth, chosen.parallel_depth), start_depth=chosen.start_depth)

    return replaced(CppKernel, "decide_parallel_depth", decide)


def _scatters(kernel: Any) -> bool:
    """If so, two trips may write to one place, and with threads the result would differ from run to run."""
    names = (name for each in getattr(kernel, "kernels", [kernel]) for name in each.store_buffer_names)
    return any(isinstance(getattr(V.graph.try_get_buffer(name), "data", None), ir.Scatter) for name in names)


def _depth(sizes: Any, most: int, threads: int) -> int:
    """How many of the outer loops to merge, so that each thread has a share even if the dynamic ones are short."""
    depth, trips = 0, 1
    for size in sizes[:most]:
        is_short_innermost = depth == len(sizes) - 1 and not (_is_static(size) and size >= _LONG_LOOP)
        if trips >= 2 * threads or (is_short_innermost and not all(map(_is_static, sizes[:depth]))):
            break
        depth, trips = depth + 1, trips * (int(size) if _is_static(size) else 1)
    return depth


def _is_static(size: Any) -> bool:
    return not getattr(size, "free_symbols", None)
