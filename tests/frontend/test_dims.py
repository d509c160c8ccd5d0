import copy
import dataclasses
import sys
import typing
from typing import Annotated, Optional

import pytest
import torch
from jaxtyping import Float
from support import agrees, close, compiled_only
from torch import Tensor

from magi_compiler import Dynamic, MagiWarning, dims, magi_compile, verify


def marked(annotation, value):
    def fn(x):
        return x

    fn.__annotations__ = {"x": annotation}
    return [mark.dim for mark in dims.marks_for_call(fn, dims.infer(fn), (value,), {})]


@pytest.mark.parametrize(
    "annotation, expected",
    [
        (Tensor, [0]),
        (Optional[Tensor], [0]),  # noqa: UP045
        (Tensor | None, [0]),
        (torch.LongTensor, [0]),
        (torch.nn.Parameter, [0]),
        ("Tensor", [0]),
        ("torch.FloatTensor | None", [0]),
        ("Tensor | NotImported", [0]),
        (Optional["Tensor"], [0]),
        (list[Tensor], [0]),
        (typing.Sequence[Tensor] | None, [0]),
        (tuple[Tensor, ...], [0]),
        (Annotated[Tensor, Dynamic(0, 1)], [0, 1]),
        (Annotated[Tensor, Dynamic(-1)] | None, [2]),
        ("Annotated[Tensor, Dynamic(1)]", [1]),
        (Annotated[Tensor, Dynamic()], []),
        (Annotated[Tensor, "a remark"], [0]),
        (Float[Tensor, "batch tokens 4"], [0, 1]),
        (Float[Tensor, "2 rows=3 width"], [2]),
        (Float[Tensor, "*batch 4"], [0, 1]),
        (Float[Tensor, "2 ... width"], [1, 2]),
        (int, []),
        ("not python", []),
    ],
)
def test_inference(annotation, expected):
    assert marked(annotation, torch.ones(2, 3, 4)) == expected


def test_inference_passes_over_what_has_no_dim():
    assert [marked(Tensor, value) for value in (None, 3.0, torch.tensor(1.0))] == [[], [], []]
    assert marked(list[Tensor], [torch.ones(2), torch.ones(3)]) == [0, 0]


@pytest.mark.parametrize("first", [0, 1, 5])
def test_sizes_from_two_share_a_trace(first, backend):
    @magi_compile
    def fn(x: Tensor):
        return x.sum(1) + x.shape[0]

    for size in (first, 2, 3, 40):
        agrees(fn, torch.randn(size, 3))
    compiled_only(fn, traces=1 if first > 1 else 2)


def test_sizes_that_are_equal_by_chance_stay_independent():
    fn = magi_compile(lambda a, b: a[:, None] * b, dynamic_arg_dims={"a": 0, "b": [-1]})
    agrees(fn, torch.randn(3), torch.randn(3))
    agrees(fn, torch.randn(4), torch.randn(5))
    compiled_only(fn, traces=1)


@dataclasses.dataclass
class Batch:
    tokens: Tensor
    extra: dict


def test_paths_and_keyword_arguments():
    @magi_compile(dynamic_arg_dims={"batch.tokens": -1, "batch.extra.mask": 0, "bias": 0, "absent": 0})
    def fn(batch, **kwargs):
        return batch.tokens.sum() + batch.extra["mask"].sum() + kwargs["bias"].sum()

    for size in (2, 5):
        agrees(fn, Batch(torch.randn(2, size), {"mask": torch.randn(size + 1)}), bias=torch.randn(size + 2))
    compiled_only(fn, traces=1)


@pytest.mark.parametrize("dynamic_arg_dims", [{}, None])
def test_a_static_dim_that_varies_becomes_dynamic(dynamic_arg_dims):
    fn = magi_compile(lambda x: x + 1, dynamic_arg_dims=dynamic_arg_dims)
    for size in (2, 3, 4, 5):
        agrees(fn, torch.randn(size))
    assert compiled_only(fn, traces=2).reasons[1] == "x.shape: (2,) -> (3,)"


def test_an_empty_dict_does_not_infer():
    @magi_compile(dynamic_arg_dims={})
    def fn(x: Tensor):
        return x + 1

    fn(torch.ones(2)), fn(torch.ones(3))
    compiled_only(fn, traces=2)


def pinned(x: Tensor):
    return x + torch.ones(4)


def test_a_pinned_dim_warns_only_if_it_was_named():
    close(magi_compile(pinned)(torch.ones(4)), torch.full((4,), 2.0))
    line = pinned.__code__.co_firstlineno + 1
    with pytest.warns(MagiWarning, match=rf"dim 0 of 'x'.*fixed to 4 by .*test_dims.py:{line}"):
        close(magi_compile(pinned, dynamic_arg_dims={"x": 0})(torch.ones(4)), torch.full((4,), 2.0))


def test_a_near_miss_among_keyword_arguments_warns():
    fn = magi_compile(lambda input_ids, **kwargs: input_ids + 1, dynamic_arg_dims={"input_idz": 0})
    with pytest.warns(MagiWarning, match="Did you mean 'input_ids'"):
        fn(torch.ones(2))


class Store:
    def __init__(self, max_len):
        self.max_len, self.values = max_len, torch.randn(3, max_len)


def test_masks_positions_and_lengths_vary_with_a_named_dim():
    def function(tokens, positions, store, scale):
        return (tokens * scale + positions).sum() + store.values.sum(0) / store.max_len

    compiled = magi_compile(function, dynamic_arg_dims={"tokens": 0})
    for size, max_len in ((4, 9), (6, 11), (5, 20)):
        arguments = (torch.randn(size), torch.arange(size), Store(max_len), torch.ones(1))
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    assert compiled_only(compiled, traces=1).variants[0].dynamic_dims == {
        "tokens": [0],
        "positions": [0],
        "store.values": [1],
    }


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_plain_annotations_may_name_what_only_type_checkers_import():
    def scale(x: Tensor, options: Options | None = None) -> Result:  # noqa: F821
        return x * 2

    class Model(torch.nn.Module):
        def forward(self, x: FloatTensor, cache: Cache = None) -> Result:  # noqa: F821
            return scale(x) + 1

    for function in (scale, Model()):
        compiled = magi_compile(copy.deepcopy(function))
        for rows in (3, 5):
            close(compiled(x := torch.randn(rows, 2)), function(x))
        compiled_only(compiled, traces=1)
        assert verify(compiled, x)
