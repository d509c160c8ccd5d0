"""What the manual lists as unchecked, where it says that `verify` finds it."""

import pytest
import torch
from torch import Tensor

from magi_compiler import magi_register_custom_op, verify


@magi_register_custom_op("unchecked::writes")
def writes(x: Tensor) -> Tensor:
    return x.add_(1) * 2


def asks(x):
    return x + torch.compiler.is_compiling()


def has_an_undeclared_write(x):
    y = x.sin()
    return writes(y) + y


@pytest.mark.parametrize("function", [asks, has_an_undeclared_write], ids=lambda function: function.__name__)
def test_verify_finds_it(function, inductor):
    result = verify(function, torch.ones(4))
    assert not result and result.stage in ("trace", "backend", "eager") and result.differences
