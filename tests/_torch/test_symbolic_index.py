"""An int that changes between calls stays dynamic as part of a tensor's index."""

import pytest
import torch
from support import agrees, close, compiled_only

from magi_compiler import magi_compile


def reads(cache, i, rows, mask):
    """The cache is 5 x 5 x 5 x 5, so that a wrong dim would still have the right size."""
    return (
        cache[i, 0] + 1,
        cache[None, 1:, i - 5, :, i] + 1,
        cache[i, ..., 4 - i, None, 2] + 1,
        cache[..., i, :, i // 2] + 1,
        cache[rows, i, rows] + 1,
        cache[i, :, rows] + 1,
        cache[mask, i].sum(0),
        cache[i, i, i, i] + 1,
    )


def writes(cache, i, rows, mask):
    cache[i, 0, 1:] = cache[0, 1, 1:] * 2
    cache[..., i, 1] += 1
    cache[rows, i] = 0.5
    cache[i, i, i, i] = 3
    cache[i] = cache[i].sin()
    return cache.sum()


@pytest.mark.parametrize("function", [reads, writes])
def test_each_index_gives_eagers_answer_with_no_trace_of_its_own(function):
    compiled = magi_compile(function)
    for i in range(5):
        agrees(compiled, torch.randn(5, 5, 5, 5), i, torch.tensor([3, 1]), torch.eye(5).bool())
    compiled_only(compiled, traces=2)
    with pytest.raises(IndexError):
        compiled(torch.randn(5, 5, 5, 5), 5, torch.tensor([3, 1]), torch.eye(5).bool())


def test_a_cache_is_updated_by_one_compiled_piece_for_all_layers(inductor):
    def layer(cache, layer_idx, x):
        cache[layer_idx, 0, -len(x) :] = x.sin()
        return cache[layer_idx, 0].sum(0) + x

    compiled = magi_compile(layer)
    for layer_idx in range(6):
        agrees(compiled, torch.randn(6, 2, 5, 4), layer_idx, torch.randn(3, 4))
    compiled_only(compiled, traces=2, piece_compiles=2)


def test_gradients_pass_through_a_write():
    def place(x, i):
        table = torch.zeros(4, 2, 3)
        table[i, 1] = x * 2
        return table.cumsum(0) * (3 if table.requires_grad else 1)

    compiled, x = magi_compile(place), torch.randn(3, requires_grad=True)
    for i in range(4):
        close(*(torch.autograd.grad(each(x, i).sum(), x) for each in (compiled, place)))
    compiled_only(compiled, traces=2)
