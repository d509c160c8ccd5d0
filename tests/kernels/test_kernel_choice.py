"""A kernel wins only on operands that it is known to take, and only after it gave ATen's result."""

import math
import os
import sys
from pathlib import Path

import pytest
import torch
from support import close, compiled_only, run
from torch.nn import functional as F

from magi_compiler import magi_compile
from magi_compiler.kernels import autotune
from magi_compiler.kernels.sites.linear import LinearSite


def tuner(stored=None):
    return autotune.Tuner(lambda question: stored, lambda question, choice: None)


@pytest.fixture
def last_wins(monkeypatch):
    monkeypatch.setattr(autotune, "fastest", lambda candidates: list(candidates)[-1])


def declines(result):
    raise RuntimeError("could not create a primitive descriptor")


@pytest.mark.parametrize("special", [1.0, math.inf, math.nan])
def test_only_a_candidate_that_agrees_with_the_first_can_win(last_wins, special):
    right = torch.tensor([[special, 2.0], [3.0, -4.0]])

    def winner(change):
        return tuner().choose("problem", {"ATen": lambda: right, "other": lambda: change(right)})

    assert winner(lambda result: result * (1 + 1e-6)) == "other"
    for change in (
        lambda result: result + 0.01,
        lambda result: result.where(result != 3, math.nan),
        lambda result: result.T.contiguous().T,
        lambda result: result.double(),
        lambda result: result[:1],
        declines,
    ):
        assert winner(change) == "ATen"


def test_a_first_call_on_zeros_does_not_hide_a_wrong_kernel(last_wins):
    class Library:
        address, evict = staticmethod(id), staticmethod(max)

        @staticmethod
        def run(address, parameters, threads, *operands):
            return operands[-1].zero_() is not None

    site, weight, x = LinearSite("none", {"in_place.cpp": Library}, tuner()), torch.randn(5, 8), torch.randn(3, 8)
    site.run(torch.zeros(3, 8), weight, None, None, None)
    close(site.run(x, weight, None, None, None), x @ weight.T)


def test_a_stored_choice_does_not_bring_in_an_unfit_kernel():
    x, weight, bias = torch.randn(3, 8), torch.randn(9, 8), torch.randn(9, 2)[:, 1]
    close(LinearSite("none", {}, tuner("oneDNN")).run(x, weight, bias, None, None), F.linear(x, weight, bias))


def test_a_strided_bias_in_generated_code(inductor, monkeypatch):
    monkeypatch.setattr(
        autotune.Tuner, "choose", lambda self, problem, names: "oneDNN" if "oneDNN" in names else "ATen"
    )
    x, filters, weight, table = map(torch.randn, [(2, 16, 6, 6), (16, 8, 3, 3), (16, 4), (16, 2)])

    def function(x):
        return F.linear(F.conv2d(x, filters, table[:, 0], groups=2), weight, table[:, 1])

    compiled = magi_compile(function)
    close(compiled(x), function(x), atol=1e-3)
    compiled_only(compiled)


def test_random_geometries_and_layouts():
    """In a child process, since a kernel that is given what it cannot take may crash."""
    cases = os.environ.get("KERNEL_CASES", "300")
    assert "ok" in run(sys.executable, Path(__file__).with_name("fuzz_kernels.py"), cases)
