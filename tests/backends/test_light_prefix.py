"""Inductor's kernels built with our light header give what they give with torch's, and what eager does."""

import math
import platform
import sys

import pytest
import torch
from support import close, compiled_only
from torch.nn import functional as F

from magi_compiler import magi_compile
from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.backends.inductor.load import binaries

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    reason="the light header is for GCC with AVX2 or AVX-512",
)
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 0.5, -0.5, 1.5, 2.5, 1e-40, 3e38, -100.0, 100.0]


def operands(columns):
    """Every pair of special values meets, in whole vectors and in tails."""
    x, y = torch.randn(2, len(SPECIAL) + 2, columns).mul(3).unbind()
    x[: len(SPECIAL)] = torch.tensor(SPECIAL)[:, None]
    y[:, -len(SPECIAL) :] = torch.tensor(SPECIAL)[-columns:]
    return x.clone(), y.clone()


def pointwise(x, y):
    unary = [torch.abs, torch.neg, torch.reciprocal, torch.sqrt, torch.rsqrt, torch.round, torch.floor, torch.ceil]
    unary += [torch.trunc, torch.erf, torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sin, torch.cos]
    unary += [torch.relu, torch.sigmoid, torch.sign, F.silu]
    binary = [torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.maximum, torch.minimum]
    return [each(y) for each in unary] + [each(x, y) for each in binary]


def masks(x, y):
    stored = x > y
    compared = [x == y, x != y, x <= y, x >= y, ~stored & (y < 0), stored | (y != y), stored ^ (x < 1), y.bool()]
    return compared, stored.float(), stored.long(), torch.where(stored[:1], x, y), F.pad(y, (3, 2), value=7.0) * 2


def integers(table, positions, keep):
    steps = torch.arange(positions.size(1)) * 3 - positions
    small = steps.int()
    found = [table.gather(1, positions), F.embedding(positions, table.t()), steps.float(), small.float(), -small * 5]
    return found, steps.clamp(-4, 9), torch.where(keep, steps, 2), steps < 0, keep & (small >= 2), keep.any(1)


def reductions(x, y):
    return x.sum(1), y.sum(0), y.amax(1), x.amin(1), y.amin(0), y.softmax(1), x.mean(1), x.t().contiguous() + y.t()


def moments(x):
    """A norm takes them in float32, while `var` takes them in float64, which the light header lacks."""
    return torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-5)[1:]


def long_reductions(x):
    """The sums and the variances are taken in chunks, on several levels."""
    return x.mean(1), moments(x), moments(x.view(-1, 5).t()), moments(x.flatten()), x.mean()


def integer_operands(columns):
    return torch.randn(6, 50), torch.randint(50, (6, columns)), torch.rand(6, columns) < 0.1


CASES = {
    pointwise: [operands(columns) for columns in (37, 64, 3)],
    masks: [operands(columns) for columns in (37, 64, 3)],
    integers: [integer_operands(columns) for columns in (37, 64, 3)],
    reductions: [operands(37), *(torch.randn(2, 15, columns).unbind() for columns in (64, 3, 21))],
    long_reductions: [(torch.randn(5, columns) + 3,) for columns in (5003, 400_001, 7)],
}


@pytest.fixture
def builds(inductor, monkeypatch):
    """For each module, whether the light header served."""
    found, original = [], toolchain._build_lightly

    def build(*given):
        found.append((binary := original(*given)) is not None)
        return binary

    monkeypatch.setattr(toolchain, "_build_lightly", build)
    return found


def run(function, calls, tag):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    dims = {name: 1 for name in names if name != "table"}
    compiled = magi_compile(function, model_tag=tag, dynamic_arg_dims=dims)
    results = [compiled(*(each.clone() for each in arguments)) for arguments in calls]
    compiled_only(compiled)
    return results


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_kernels_agree_with_eager(function, builds):
    calls = CASES[function]
    close(run(function, calls, "light"), [function(*arguments) for arguments in calls])
    assert builds and all(builds)


@pytest.mark.slow
@pytest.mark.parametrize("function", [pointwise, masks, integers, reductions], ids=lambda function: function.__name__)
def test_kernels_agree_exactly_with_those_of_torchs_header(function, builds, monkeypatch, tmp_path):
    monkeypatch.setattr(binaries, "_kernels", {})
    light = run(function, CASES[function], "light")
    assert builds and all(builds)
    binaries._kernels.clear()
    monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(tmp_path / "other"))
    monkeypatch.setattr(toolchain, "_build_lightly", lambda *_: builds.append(False))
    close(light, run(function, CASES[function], "full"), rtol=0, atol=0)
    assert not builds[-1]


def test_static_tails_of_a_few_elements(builds):
    def tails(images, counts):
        return [each.transpose(1, 2).contiguous() * 2 for each in images], [each[:, 1:] * 3 for each in counts]

    images, counts = [torch.randn(2, n, 24) for n in (2, 3, 9)], [torch.randint(99, (20, n)) for n in (34, 36, 39)]
    compiled = magi_compile(tails, dynamic_arg_dims={})
    torch.testing.assert_close(compiled(images, counts), tails(images, counts), rtol=0, atol=0)
    compiled_only(compiled)
    assert builds and all(builds)


def test_what_the_header_lacks_is_built_with_torchs(builds):
    def function(x):
        return x.double().sinh(), x.long() // 2, x.bfloat16() * 2

    close(run(function, [(x := torch.randn(3, 19) * 4,)], "lacking"), [function(x)])
    assert builds == [False]


def test_an_index_out_of_bounds_is_an_error(builds):
    compiled = magi_compile(lambda table, positions: table.gather(1, positions) + 1)
    table, positions, _ = integer_operands(37)
    close(compiled(table, positions), table.gather(1, positions) + 1)
    for column in (3, 36):
        with pytest.raises(RuntimeError, match="out of bounds"):  # as in eager
            compiled(table, positions.index_fill(1, torch.tensor(column), 50))
    assert builds == [True] and compiled_only(compiled)
