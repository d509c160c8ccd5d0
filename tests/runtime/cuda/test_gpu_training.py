"""Training on a CUDA device: what backward keeps, and how it adds up gradients."""

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, gradients
from torch import nn
from torch.nn import functional as F

from magi_compiler import magi_compile

pytestmark = pytest.mark.gpu


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 32, False), nn.Linear(8, 32, False), nn.Linear(32, 8, False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def test_backward_keeps_what_it_would_have_to_write_again_and_nothing_that_fuses(inductor):
    model, eager = compiled_and_eager(Gated().cuda())
    x = torch.randn(2, 5, 8, device="cuda")
    close(gradients(model, x), gradients(eager, x))
    kept = compiled_only(model).variants[0].kept
    assert sorted(row.what for row in kept) == ["an input", "aten::mm", "aten::mm", "aten::mul"]


def test_backward_adds_up_sibling_products_in_one_buffer(inductor):
    def function(x, y, z, weights):
        five = sum(F.linear(x, each).sin() for each in weights)
        read_again = y @ weights[0].t()
        return five + (read_again + z @ weights[1].t()) * read_again + (y[:1] @ weights[2].t() + z @ weights[3].t())

    weights = [torch.randn(6, 8, device="cuda", requires_grad=True) for _ in range(5)]
    compiled = magi_compile(function, dynamic_arg_dims={"x": 1, "y": 0, "z": 0})
    for rows in (5, 3):
        x, y, z = (torch.randn(*sizes, rows, 8, device="cuda", requires_grad=True) for sizes in ([2], [], []))
        outputs = [each(x, y, z, weights) for each in (compiled, function)]
        close(*([each, *torch.autograd.grad(each.sum(), (x, y, z, *weights))] for each in outputs), atol=1e-3)
    (piece,) = compiled_only(compiled).variants[0].pieces
    calls = [line.split("addmm(")[1] for line in piece.texts["generated backward"].splitlines() if "addmm(" in line]
    assert sum(each.endswith(f"out={each.split(',')[0]})") for each in calls) >= 3


def test_backward_sums_sibling_biases_in_one_launch(inductor):
    def function(x, y, z, biases):
        return torch.cat([(each + bias).sin() for each, bias in zip((x, y, z), biases, strict=True)], 1)

    biases = [torch.randn(8, device="cuda", requires_grad=True) for _ in range(3)]
    compiled = magi_compile(function, dynamic_arg_dims={"x": 0, "y": 0, "z": 0})
    for rows in (5, 3):
        given, gradient = [torch.randn(rows, 8, device="cuda") for _ in range(3)], torch.randn(rows, 24, device="cuda")
        close(*(torch.autograd.grad(each(*given, biases), biases, gradient) for each in (compiled, function)))
    (piece,) = compiled_only(compiled).variants[0].pieces
    assert piece.texts["plan of backward"].count(".run(") == 1
