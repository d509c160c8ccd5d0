"""What the manual lists as unchecked, where it says that `verify` finds it."""

import functools

import pytest
import torch
from torch import Tensor

from magi_compiler import magi_register_custom_op, verify

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
SHARED = {"step": 0}


@magi_register_custom_op("unchecked::add_step")
def add_step(x: Tensor) -> Tensor:
    return x + SHARED["step"]


@magi_register_custom_op("unchecked::writes")
def writes(x: Tensor) -> Tensor:
    return x.add_(1) * 2


@functools.cache
def total(size):
    return torch.zeros(size)


def asks(x):
    return x + torch.compiler.is_compiling()


def writes_to_a_cached_tensor(x):
    total(4).add_(1)
    return x + total(4).sum()


def shares_a_value_with_an_op(x):
    SHARED["step"] = 5
    y = add_step(x)
    SHARED["step"] = 0
    return y


def has_an_undeclared_write(x):
    y = x.sin()
    return writes(y) + y


def catches_an_error(x):
    try:
        return torch.linalg.cholesky(-x.diag())
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    "function",
    [asks, writes_to_a_cached_tensor, shares_a_value_with_an_op, has_an_undeclared_write, catches_an_error],
    ids=lambda function: function.__name__,
)
def test_verify_finds_it(function, inductor):
    result = verify(function, torch.ones(4))
    assert not result and result.stage in ("trace", "backend", "eager") and result.differences
