"""Matrix products as a share of the machine's limit: its rate of multiply-adds, or one read of the weights if slower.

Each workload is a stack of linear layers with the shapes and rows of a serving workload: the square projections of its
attention, its feed-forward layers up and down, or its vocabulary head. Those of decoding have few rows. The caches are
flushed before each call, so every weight comes from memory, as it does in a large model.
"""

import copy
import functools
import itertools
import statistics
from typing import NamedTuple

import limits
import torch
from common import arguments, cpu_name, finish, private_caches
from turns import median_seconds

from magi_compiler import magi_compile
from magi_compiler.demo.run import relative_error

FLUSH_BYTES = 512 * 2**20  # more than a processor's caches hold


class Stack(NamedTuple):
    rows: int
    widths: list[int]  # of the input, and then of each layer's output
    bias: bool = True
    dtype: torch.dtype = torch.float32


def alternating(width: int, inner: int, pairs: int = 4) -> list[int]:
    return [width, *[inner, width] * pairs]


FLOAT32_STACKS = {
    "dit-1k-square": Stack(1024, alternating(384, 384)),
    "dit-1k-mlp": Stack(1024, alternating(384, 1536)),
    "smol-512-square": Stack(512, alternating(576, 576), bias=False),
    "smol-512-mlp": Stack(512, alternating(576, 1536), bias=False),
    "smol-512-head": Stack(512, [576, 49152], bias=False),
    "minilm-batch-square": Stack(4096, alternating(384, 384)),
    "minilm-batch-mlp": Stack(4096, alternating(384, 1536)),
    "vit-batch-square": Stack(1576, alternating(768, 768)),
    "vit-batch-mlp": Stack(1576, alternating(768, 3072)),
    **{f"decode-{rows}-mlp": Stack(rows, alternating(576, 1536, pairs=12), bias=False) for rows in (1, 8, 32)},
}
STACKS = {
    **FLOAT32_STACKS,
    **{f"{name}-bfloat16": stack._replace(dtype=torch.bfloat16) for name, stack in FLOAT32_STACKS.items()},
}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-4}


def measure(stack: Stack, flush: torch.Tensor) -> dict[str, dict[str, float]]:
    torch.manual_seed(0)
    shapes = list(itertools.pairwise(stack.widths))
    eager = torch.nn.Sequential(*(torch.nn.Linear(*shape, bias=stack.bias) for shape in shapes))
    eager = eager.to(stack.dtype).eval()
    compiled = magi_compile(copy.deepcopy(eager), dynamic_arg_dims={"input": 0})
    x = torch.randn(stack.rows, stack.widths[0], dtype=stack.dtype)
    if not (error := relative_error(compiled(x), eager(x))) <= TOLERANCES[stack.dtype]:
        raise SystemExit(f"The compiled stack differs from eager by {error:.1e}.")
    systems = {"aten": functools.partial(eager, x), "magi": functools.partial(compiled, x)}
    flops = 2 * stack.rows * sum(k * n for k, n in shapes)
    arithmetic, arithmetic_flops = limits.multiply_adds(stack.dtype)
    calls = {**systems, "arithmetic": arithmetic, "read": limits.one_read(eager.parameters())[0]}
    seconds = median_seconds(calls, turns=7, seconds=2, before=limits.one_read([flush])[0])
    seconds["limit"] = max(seconds["arithmetic"] * flops / arithmetic_flops, seconds["read"])
    return {
        name: {"GFLOP/s": flops / seconds[name] / 1e9, "share_of_limit": seconds["limit"] / seconds[name]}
        for name in (*systems, "limit")
    }


if __name__ == "__main__":
    given = arguments(__doc__, list(STACKS))
    with private_caches(), torch.no_grad():
        ballast = torch.ones(FLUSH_BYTES, dtype=torch.uint8)
        results = {name: measure(STACKS[name], ballast) for name in given.names}
    finish(results, given.json)
    print(f"\nShares of the limit on {cpu_name()}:")
    for system in ("aten", "magi"):
        shares = [rows[system]["share_of_limit"] for rows in results.values()]
        print(f"{system}: geometric mean {statistics.geometric_mean(shares):.2f}, least {min(shares):.2f}")
