"""Repairs to how Inductor indexes, fuses and vectorises loops."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen import cpp
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import ModularIndexing

from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Wrap, repair

BYTES = (torch.int8, torch.uint8)
_CHEAP_OPS, _FEW_ELEMENTS = 12, 2**16  # a value with no more ops, or broadcast to no more elements, may be recomputed


@repair(WRONG_RESULT, "test_loops", issue=196681)
def ragged_tiles() -> Patches:
    yield Wrap(cpp.CppKernelProxy, "aggregate_reduction_buffers", _storing_the_tail_apart)


def _storing_the_tail_apart(aggregate: Callable[..., None], kernel: Any, has_tail: bool, tiled: Any) -> None:
    """Make a tiled loop around a reduction store only the valid lanes of its last tile.

    Inductor does that only if the reduction is the very next loop. Otherwise it stores a whole vector, into the next
    row or past the buffer's end.
    """
    if tiled is not None and not tiled.is_reduction:
        has_tail = any(loop.is_reduction for loop in kernel.loop_nest.loops)
    aggregate(kernel, has_tail, tiled)


@repair(WRONG_RESULT, "test_loops", issue=185702)
def local_buffers() -> Patches:
    yield Wrap(cpp.OuterLoopFusedSchedulerNode, "check_outer_fusion_loop_level_attr", _one_row_at_a_time)


def _one_row_at_a_time(may_share: Callable[..., bool], node: Any, kernels: Any, depth: int) -> bool:
    """Do not fuse vectorised outer loops of kernels that pass a row on in a local buffer.

    The buffer holds one row. A vectorised iteration has several, which overwrite each other.
    """
    is_tiled = any(loop.steps != 1 for each in kernels for loop in each.loop_nest.loops[:depth])
    return not (is_tiled and V.local_buffer_context.local_buffers) and may_share(node, kernels, depth)


@repair(WRONG_RESULT, "test_loops", issue=191499)
def reductions_of_bytes() -> Patches:
    yield Wrap(cpp.TilingSelect, "_select_tiling_indices", _no_reduction_across_byte_lanes)


def _no_reduction_across_byte_lanes(
    select: Callable[..., list[int]], selector: Any, functions: Any, sizes: Any, *rest: Any
) -> list[int]:
    """Do not vectorise along a reduction of bytes, which would take in the unused lanes' zeros."""
    tiled = select(selector, functions, sizes, *rest)
    outer_loops = min(len(outer) for outer, _ in sizes)
    blocks = [block for body in cpp._get_loop_body(functions) for block in (body.root_block, *body.subblocks.values())]
    reductions = [node for block in blocks for node in block.graph.nodes if node.target == "reduction"]
    reduces_bytes = any(node.args[2] in BYTES for node in reductions)
    return [] if reduces_bytes and any(loop >= outer_loops for loop in tiled) else tiled


@repair(WRONG_RESULT, "test_two_bfloat16_biases_with_the_same_gradient")
def sums_stored_twice() -> Patches:
    yield Wrap(cpp.CppVecKernel, "store_reduction", _in_a_block_of_its_own)


def _in_a_block_of_its_own(store: Callable[..., None], kernel: Any, *args: Any) -> None:
    """Put each store of a reduction in braces, since it declares a variable that is named after the accumulator.

    Otherwise the C++ does not compile if one sum is stored twice, as for two bfloat16 biases with the same gradient.
    """
    kernel.reduction_suffix.writeline("{")
    store(kernel, *args)
    kernel.reduction_suffix.writeline("}")


@repair(WRONG_RESULT, "test_writes", issue=198270)
def fused_writes() -> Patches:
    yield Wrap(Scheduler, "can_fuse", _unless_it_overwrites_an_operand)


def _unless_it_overwrites_an_operand(
    can_fuse: Callable[..., bool], scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any
) -> bool:
    """Refuse to fuse a read and a write of one buffer unless each iteration keeps to its own element.

    Inductor checks that by the buffer's name, which changes with each write. So it misses the reads of a buffer that
    has been written before, and a shift of its rows then reads what it has just stored.
    """
    real_name = scheduler.mutation_real_name
    for write in (each for node in second.get_nodes() for each in node.read_writes.writes if each.name in real_name):
        for read in (each for node in first.get_nodes() for each in node.read_writes.reads):
            if isinstance(read, MemoryDep) and real_name.get(read.name, read.name) == real_name[write.name]:
                if not (isinstance(write, MemoryDep) and (read.index, read.size) == (write.index, write.size)):
                    return False
    return can_fuse(scheduler, first, second, *args, **kwargs)


@repair(WRONG_RESULT, "test_reversed_repeats_with_dynamic_sizes", until=(2, 13), issue=190966)
def negative_remainders() -> Patches:
    yield Wrap(ModularIndexing, "eval", _keeping_the_base_positive)


def _keeping_the_base_positive(simplify: Callable[..., Any], base: Any, divisor: Any, modulus: Any) -> Any:
    """Leave `(base // divisor) % modulus` unsimplified if dropping whole periods could make `base` negative.

    Torch drops them anyway. C's remainder is then negative, and the kernel reads before its buffer.
    """
    if isinstance(base, sympy.Add) and modulus != 1 and (divisor == 1 or _common_factor(base, divisor) == 1):
        period = divisor * modulus
        if any(not term.is_nonnegative and _common_factor(term, period) != period for term in base.args):
            return None
    return simplify(base, divisor, modulus)


def _common_factor(left: Any, right: Any) -> Any:
    try:
        return sympy.gcd(left, right)
    except sympy.PolynomialError:
        return 1


@repair(SPEED, "test_a_costly_value_is_computed_once_before_it_is_broadcast", since=(2, 13))
def costly_broadcasts() -> Patches:
    yield Wrap(ir.StorageBox, "mark_reuse", _storing_what_is_costly)


def _storing_what_is_costly(mark: Callable[..., None], box: Any, copies: int, graph_reuse: bool = True) -> None:
    """On the CPU, store a gather or a long expression before it is broadcast.

    Inductor would work it out again for each copy, as for an attention bias that all windows and heads share.
    """
    if not graph_reuse and copies > 1 and isinstance(box.data, ir.Pointwise) and ir.is_cpu(box.data):
        counted = box.data.inner_fn_opcount()
        is_costly = counted.num_ops > _CHEAP_OPS or "indirect_indexing" in counted.used_ops
        if is_costly and copies * V.graph.sizevars.optimization_hint(box.get_numel()) > _FEW_ELEMENTS:
            box.realize()
            stored: Any = box.data
            stored._force_realize = True  # or a value that reads no memory, such as a mask, would still be inlined
    mark(box, copies, graph_reuse=graph_reuse)
