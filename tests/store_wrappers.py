"""Store the wrappers that this release of torch generates for a small model, as fixtures for test_plans.py.

    python tests/store_wrappers.py cpu
    python tests/cuda_stand_in tests/store_wrappers.py cuda

A file has a line of JSON with what the source does not show, and then the wrapper without its imports, its comments
and the source of its kernels.
"""

import ast
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from magi_compiler import magi_compile
from magi_compiler.backends.inductor import compile as inductor

FOLDER = Path(__file__).parent / "backends" / "wrappers"


class Layer(nn.Module):
    """Has a grouped convolution, sibling linear layers, attention, a constant and a write to an input."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv1d(32, 32, 3, padding=1, groups=2), nn.LayerNorm(32)
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, calls):
        calls += 1
        h = self.norm(self.mix(x.mT).mT)
        q, k, v = (each(h).unflatten(2, (2, 16)).transpose(1, 2) for each in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.out(h) * torch.tensor([float(each) for each in range(32)], device=x.device)


class Generated(BaseException):
    """Ends a compile before its C++ is built."""


class WithoutKernels(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.Constant("...") if isinstance(node.value, str) and "\n" in node.value else node


def text_of(wrapper):
    facts = {
        "layouts": wrapper.layouts,
        "constants": list(wrapper.constants),
        "gpu": wrapper.gpu and [*wrapper.gpu[:3], list(wrapper.gpu.kernels)],
    }
    module = WithoutKernels().visit(ast.parse(wrapper.source))
    parts = [ast.unparse(node) for node in module.body]
    return "\n".join([json.dumps(facts), *(part for part in parts if "def call(" in part or "'...'" in part), ""])


def store(device):
    def keep(artifact, lowered, generated, extensions):
        wrappers = generated.compiled.wrappers
        for name, wrapper in zip(
            ["inference"] if len(wrappers) == 1 else ["forward", "backward"], wrappers, strict=True
        ):
            release = ".".join(torch.__version__.split(".")[:2])
            (FOLDER / f"{release}-{device}-{name}.txt").write_text(text_of(wrapper))
        raise Generated

    for trains in (False, True):
        model = magi_compile(Layer().to(device), dynamic_arg_dims={"x": 1})
        with mock.patch.multiple(inductor, _start_building=keep, _libraries_for=lambda *_: {}), suppress(Generated):
            with torch.set_grad_enabled(trains):
                model(torch.randn(2, 12, 32, device=device), torch.zeros((), device=device))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(MAGI_COMPILE_CACHE_ROOT_DIR=cache, MAGI_COMPILE_BACKEND="inductor")
        store(sys.argv[1])
