"""Ints that change between calls, passed to ops whose schemas say `int`."""

import pytest
import torch
from support import agrees, compiled_only

from magi_compiler import magi_compile

LIBRARY = torch.library.Library("ints", "FRAGMENT")


def define(schema, kernel, fake):
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"ints::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.ints, name)


def _store(cache, layer_idx, new):
    cache[layer_idx, -len(new) :] = new
    return cache[layer_idx].clone()


store = define(
    "store(Tensor(a!) cache, int layer_idx, Tensor new) -> Tensor",
    _store,
    lambda cache, layer_idx, new: torch.empty_like(cache[layer_idx]),
)
head = define(
    "head(Tensor x, int[] counts, *, int? more=2) -> Tensor",
    lambda x, counts, more=2: x[: sum(counts) + more].clone(),
    lambda x, counts, more=2: x.new_empty(sum(counts) + more),
)


def _widths(x, index):
    return x.new_ones({0: 2, 1: 3, 2: 4}[index])


def _wider_later(x, index):
    return x.new_ones(2 if index < 2 else 5)


looked_up = define("looked_up(Tensor x, int index) -> Tensor", _widths, _widths)
branching = define("branching(Tensor x, int index) -> Tensor", _wider_later, _wider_later)
composite = define("composite(Tensor x, int index) -> Tensor", _widths, None)


class Weights:
    """Not a module: each layer's weights are passed in, beside its index."""

    def __init__(self):
        self.scale = torch.randn(4)


def test_a_layers_index_is_not_traced_for_each_layer(backend):
    def layer(weights, layer_idx, x, cache):
        return x + store(cache, layer_idx, x * weights.scale).mean(0)

    for most in (2, 0):  # the second target starts from the cache
        function = magi_compile(layer, dynamic_arg_dims={"x": 0, "cache": 1})
        for rows in (3, 5):
            for layer_idx in range(40):
                agrees(function, Weights(), layer_idx, torch.randn(rows, 4), torch.randn(40, rows + 3, 4))
        assert compiled_only(function).traces <= most


def test_the_sizes_of_the_result_follow_the_ints():
    function = magi_compile(lambda x, counts, more: head(x + 1, counts, more=more).flip(0))
    for counts, more in (([3, 4], 5), ([5, 6], 2), ([2, 7], 3), ([8, 2], 4)):
        agrees(function, torch.randn(20), counts, more)
    assert compiled_only(function).traces <= 2


@pytest.mark.parametrize("op", [looked_up, branching, composite], ids=str)
def test_what_the_op_assumes_of_an_int_is_guarded(op):
    function = magi_compile(lambda x, index: x * op(x, index).shape[0])
    for index in (0, 1, 2, 1):
        agrees(function, torch.randn(3), index)
    compiled_only(function)
