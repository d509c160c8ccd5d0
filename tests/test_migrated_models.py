"""Models with the habits of MagiCompiler's users: experts for each kind of token, whose counts come with the call."""

import pytest
import torch
from support import agrees, close, compiled_only
from torch import Tensor, nn

from magi_compiler import magi_compile, magi_register_custom_op


@magi_register_custom_op("migrated::centre", is_subgraph_boundary=True)
def centre(x: Tensor, shares: list[int]) -> Tensor:
    return torch.cat([part - part.mean(0) for part in x.split(shares)])


class CountsInList:
    def __init__(self, counts):
        self.counts = list(counts)


class CountsInShape:
    def __init__(self, counts):
        self.carrier = torch.empty(counts, device="meta")
        for dim in range(len(counts)):
            torch._dynamo.decorators.mark_unbacked(self.carrier, dim)

    @property
    def counts(self):
        return list(self.carrier.shape)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(4, 4) for _ in range(3)) for _ in range(2))

    def forward(self, x: Tensor, routing, shares: list[int]):
        for experts in self.layers:
            x = torch.cat([expert(part) for expert, part in zip(experts, x.split(routing.counts), strict=True)])
            x = centre(x.tanh(), shares)
        return x


@pytest.mark.parametrize(
    "routing, cases, traces",
    [
        (CountsInList, [(6, 3, 2), (9, 5, 5), (2, 7, 3), (4, 4, 4)], 1),
        (CountsInShape, [(6, 3, 2), (9, 0, 5), (7, 4, 0), (5, 1, 1), (0, 4, 4)], 1),
        (CountsInShape, [(9, 0, 1), (6, 3, 2), (7, 1, 0)], 1),
    ],
)
@torch.no_grad()
def test_counts_of_tokens_settle_and_are_stored(routing, cases, traces):
    for most in (traces, 0):  # the second model starts from the cache
        model = magi_compile(Experts())
        for counts in cases:
            total = sum(counts)
            arguments = torch.randn(total, 4), routing(counts), [total // 2, total - total // 2]
            close(model(*arguments), Experts.forward(model, *arguments))
        assert compiled_only(model).traces <= most


def test_the_longest_sequence_is_dynamic_from_the_start():
    def scaled(x: Tensor, *, max_seqlen_q):
        return x[:max_seqlen_q] / max_seqlen_q

    function = magi_compile(scaled)
    for rows, longest in ((7, 4), (9, 6), (8, 3)):
        agrees(function, torch.randn(rows, 2), max_seqlen_q=longest)
    compiled_only(function, traces=1)


def test_a_marked_tensor_that_holds_data_may_be_empty_or_strided():
    function = magi_compile(lambda x: (x * 2).flatten().cos(), dynamic_arg_dims={})
    for traces, x in ((1, torch.randn(3, 5)), (1, torch.randn(3, 0)), (1, torch.randn(3, 1)), (2, torch.randn(5, 3).T)):
        torch._dynamo.decorators.mark_unbacked(x, 1)
        close(function(x), function.original(x))
        compiled_only(function, traces=traces)
