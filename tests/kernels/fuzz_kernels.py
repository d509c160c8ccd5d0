"""Runs each kernel that is offered for random operands against float64. The argument is the number of cases."""

import collections
import random
import sys

import torch
from torch.nn import functional as F

from magi_compiler._torch import onednn
from magi_compiler._torch.inductor import codegen
from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.backends.inductor.load import binaries
from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.sites.frozen_linear import FrozenLinearSite
from magi_compiler.kernels.sites.linear import LinearSite
from magi_compiler.kernels.sites.matmul import MatmulSite

chance = random.Random(0)
pick = chance.choice
offered = collections.Counter()


class LastWins:
    """Stands for a tuner that has a stored choice, and so checks nothing."""

    def choose(self, problem, names):
        offered[problem.split()[0], list(names)[-1]] += 1
        return list(names)[-1]


def tensor(sizes, dtype, order=None):
    """Mostly dense in the given order of dims. Else in any order, sliced, expanded, or with odd unused strides."""
    style = pick(["dense"] * 6 + ["shuffled", "sliced", "expanded", "odd"])
    order = chance.sample(range(len(sizes)), len(sizes)) if style == "shuffled" else order or range(len(sizes))
    strides, step = [0] * len(sizes), 1
    for dim in reversed(order):
        step *= pick([1, 2]) if style == "sliced" else 1
        strides[dim], step = step, step * sizes[dim]
    if style == "expanded":
        strides[chance.randrange(len(sizes))] = 0
    if style == "odd":
        strides = [pick([0, 1, 7]) if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
    offset = pick([0, 0, 1])
    return torch.randn(step + offset).to(dtype).as_strided(sizes, strides, offset)


def check(found, eager, exact, *case):
    allowed = (1e-4 if found.dtype is torch.float32 else 2**-5) * (1 + exact.abs().max())
    assert found.dtype == eager.dtype and (found - exact).abs().max() <= allowed, case
    dims = zip(found.stride(), eager.stride(), found.shape, strict=True)
    assert all(ours == theirs or size == 1 for ours, theirs, size in dims), case


def doubled(*operands):
    return [None if each is None else each.double() for each in operands]


def linear(dtype, libraries):
    m, n, k = (pick([1, 2, 5, 16, 33, 70]) for _ in range(3))
    x, weight = tensor((m, k), dtype).contiguous(), tensor((n, k), dtype, pick([None, (1, 0)]))
    bias = pick([None, tensor((n,), dtype)])
    eager, exact = F.linear(x, weight, bias), F.linear(*doubled(x, weight, bias))
    for each in ({}, libraries):
        case = (x.shape, x.stride(), weight.shape, weight.stride())
        check(LinearSite("none", each, LastWins()).run(x, weight, bias, None, None), eager, exact, *case)
        frozen = FrozenLinearSite("none", each, LastWins())
        check(frozen.run(x, [weight], [] if bias is None else [bias]), eager, exact, *case)


def product(dtype, matmuls):
    m, n, k = (pick([1, 33, 64, 300]) for _ in range(3))
    left, right = (tensor(sizes, dtype, pick([None, (1, 0)])) for sizes in ((m, k), (k, n)))
    bias = tensor((n,), dtype)
    for site in matmuls:
        site.run(bias, left, right, out := torch.empty(m, n, dtype=dtype))
        check(out, out, torch.addmm(*doubled(bias, left, right)), m, n, k, left.stride(), right.stride())


def main(cases):
    with codegen.settings({}, trust_cpu_flags=True):
        builds = toolchain.build_kernel_libraries(codegen.compiler_command(), Gemm)
    libraries = {name: binaries.kernel_library(build.result(), name) for name, build in builds.items()}
    dtypes = [torch.float32, *([torch.bfloat16] if onednn.supports(torch.bfloat16) else [])]
    for threads in (1, 2):
        torch.set_num_threads(threads)
        matmuls = [MatmulSite("", each, LastWins()) for each in ({}, libraries)]
        for _ in range(cases // 2):
            dtype = pick(dtypes)
            linear(dtype, libraries), product(dtype, matmuls)
    wanted = [(kind, "in-place") for kind in ("linear", "frozen", "product")]
    if onednn.supports(torch.float32):
        wanted += [(kind, "oneDNN") for kind in ("linear", "frozen", "product")]
    assert all(offered[each] for each in wanted), offered
    print("ok", dict(offered))


if __name__ == "__main__":
    with torch.no_grad():
        main(int(sys.argv[1]))
