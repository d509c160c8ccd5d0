"""Parameters that are annotated with a `Literal` or an enum."""

import dataclasses
import enum
from typing import Literal

import torch
from support import agrees, compiled_only, is_hit
from torch import Tensor

from magi_compiler import magi_compile, magi_register_custom_op


class Sign(enum.Enum):
    KEEP = "keep"
    FLIP = "flip"


@dataclasses.dataclass(frozen=True)
class Options:
    sign: Sign
    times: Literal[1, 2] = 2


@magi_register_custom_op("choices::pick")
def pick(x: Tensor, how: Literal["sin", "cos"] = "sin") -> Tensor:
    return getattr(x, how)()


@magi_register_custom_op("choices::signed", is_subgraph_boundary=True)
def signed(x: Tensor, options: Options, again: Sign = Sign.KEEP) -> Tensor:
    return x * options.times * (-1 if (options.sign is Sign.FLIP) != (again is Sign.FLIP) else 1)


def test_the_kernel_gets_what_it_declared():
    x = torch.randn(3)
    assert torch.equal(pick(x, "cos"), x.cos()) and torch.equal(signed(x, Options(Sign.FLIP)), -2 * x)
    assert torch.equal(signed(x, Options(Sign.KEEP, 1), again="flip"), -x)
    function = magi_compile(lambda x, sign: signed(pick(x + 1), Options(Sign.FLIP), sign))
    for sign in (*Sign, *Sign):
        agrees(function, x, sign)
    compiled_only(function, traces=2)
    restarted = magi_compile(function.original)
    agrees(restarted, x, Sign.FLIP)
    assert is_hit(compiled_only(restarted).to_dict())
