"""Choosing a trace's dynamic dims: those the user named, those that go with them, and those that changed before."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from magi_compiler._torch.dynamo import dynamic_dims
from magi_compiler.compiler.dims import implied_dims, size_lists
from magi_compiler.compiler.miss import CompileContext, Miss
from magi_compiler.dims import Mark


@contextmanager
def chosen(
    miss: Miss, marks: Sequence[Mark], context: CompileContext, histories: Sequence[bytes]
) -> Iterator[dynamic_dims.SeenSizes]:
    """Mark the dynamic dims for the length of one trace. `histories` are the sizes seen by earlier programs."""
    hints = [mark.hint for mark in marks if mark.hint]
    fixed = [(hint.tensor, hint.dim, False) for hint in hints if hint.is_static]
    marks = [mark for mark in marks if not (mark.hint and mark.hint.is_static)]
    named = [(mark.tensor, mark.dim) for mark in marks if mark.spec.named or mark.hint]
    guessed = implied_dims.guess(named, miss.roots[1:])
    varying = [*((mark.tensor, mark.dim) for mark in marks), *guessed.dims]
    static_sizes = context.config.compile_sizes
    with (
        dynamic_dims.marked((tensor, dim, tensor.shape[dim] not in static_sizes) for tensor, dim in varying),
        dynamic_dims.marked(fixed),
        dynamic_dims.loosened(
            [(hint.tensor, hint.dim) for hint in hints if hint.may_be_one],
            [hint.tensor for hint in hints if hint.any_layout],
        ),
        dynamic_dims.dynamic_ints(guessed.lengths, size_lists.patterns(miss, varying, static_sizes)),
    ):
        seen = dynamic_dims.SeenSizes(() if miss.dynamic is False else histories)
        for name, value in zip(miss.signature.names, miss.roots, strict=True) if miss.loop_breaks else ():
            if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
                seen.vary_strides(name, value)  # a loop passes slices of a tensor whose size follows its count
        yield seen
