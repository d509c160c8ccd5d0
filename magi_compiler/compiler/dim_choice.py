"""Choosing what is dynamic in one trace: what the user named, what that implies, and what has changed before."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from magi_compiler._torch import dynamic_dims
from magi_compiler.compiler import implied_dims
from magi_compiler.compiler.miss import CompileContext, Miss
from magi_compiler.dims import Mark


@contextmanager
def chosen(
    miss: Miss, marks: Sequence[Mark], context: CompileContext, histories: Sequence[bytes]
) -> Iterator[dynamic_dims.SeenSizes]:
    """Held around the trace of the call. `histories` are those of the target's earlier programs."""
    sizes = context.config.compile_sizes
    guessed = implied_dims.guess(marks, miss.roots[1:])
    varying = [*((mark.tensor, mark.dim) for mark in marks), *guessed.dims]
    dims = [(tensor, dim, tensor.shape[dim] not in sizes) for tensor, dim in varying]
    with dynamic_dims.marked(dims), dynamic_dims.dynamic_attributes(guessed.lengths):
        yield dynamic_dims.SeenSizes(histories)
