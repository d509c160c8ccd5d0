"""The cost of one boundary op and of one piece, beside the peers: python benchmarks/overhead.py

Each figure is the difference between chains of two lengths, on four numbers, divided by the difference in length.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from common import private_caches

from magi_compiler import magi_compile, magi_register_custom_op
from magi_compiler.demo.run import interleaved_medians

SHORT, LONG = 4, 68


def negate(x: torch.Tensor) -> torch.Tensor:
    return torch.neg(x)


our_op = magi_register_custom_op("overhead::ours", is_subgraph_boundary=True)(negate)
torchs_op = torch.library.custom_op("overhead::torchs", mutates_args=())(negate)
torchs_op.register_fake(torch.empty_like)


class Step(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * 0.5 + 1


def ops(op: Callable[..., Any], length: int) -> Callable[..., Any]:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(length):
            x = op(x)
        return x

    return chain


def pieces(length: int, each: Callable[..., Any] = lambda step: step) -> torch.nn.Module:
    return torch.nn.Sequential(*(each(Step()) for _ in range(length)))


CHAINS: dict[str, Callable[[int], Any]] = {
    "op: the kernel alone": lambda length: ops(negate, length),
    "op: magi": lambda length: magi_compile(ops(our_op, length)),
    "op: torch.compile": lambda length: torch.compile(ops(torchs_op, length), dynamic=False),
    "piece: eager": pieces,
    "piece: magi": lambda length: magi_compile(pieces(length)),
    "piece: torch.compile of each": lambda length: pieces(length, torch.compile),
}

if __name__ == "__main__":
    with torch.no_grad(), private_caches():
        x = torch.ones(4)
        calls = {f"{name} {n}": functools.partial(make(n), x) for name, make in CHAINS.items() for n in (SHORT, LONG)}
        for name, call in calls.items():
            assert torch.allclose(
                call(), calls[f"{'op: the kernel alone' if name[0] == 'o' else 'piece: eager'} {name.split()[-1]}"]()
            )
        seconds = interleaved_medians(calls, seconds=8)
    for name in CHAINS:
        print(f"{name:30} {(seconds[f'{name} {LONG}'] - seconds[f'{name} {SHORT}']) / (LONG - SHORT) * 1e6:6.2f} us")
