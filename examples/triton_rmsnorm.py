"""A Triton kernel as an op: residual add and RMSNorm in one pass, forward and backward.

Without a GPU, the kernels run in Triton's interpreter.
"""

import os

import torch
from torch import Tensor, nn

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import triton
import triton.language as tl

from magi_compiler import explain, magi_compile, magi_register_custom_op


@triton.jit
def forward_kernel(x, residual, weight, normed, total, scale, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside, at = columns < width, row * width + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    factor = 1 / tl.sqrt(tl.sum(values * values) / width + eps)
    tl.store(total + at, values, inside)
    tl.store(normed + at, values * factor * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)
    tl.store(scale + row, factor)


@triton.jit
def backward_kernel(by_normed, by_total, total, weight, scale, by_input, by_weight, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside, at = columns < width, row * width + columns
    factor = tl.load(scale + row)
    unit = tl.load(total + at, inside, 0.0).to(tl.float32) * factor
    incoming = tl.load(by_normed + at, inside, 0.0).to(tl.float32)
    by_unit = incoming * tl.load(weight + columns, inside, 0.0).to(tl.float32)
    through_norm = (by_unit - unit * (tl.sum(by_unit * unit) / width)) * factor
    tl.store(by_input + at, through_norm + tl.load(by_total + at, inside, 0.0).to(tl.float32), inside)
    tl.store(by_weight + at, incoming * unit, inside)


def like_forward(x, residual, weight, eps):
    return x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


def like_backward(by_normed, by_total, total, weight, scale):
    return total.new_empty(total.shape), total.new_empty(total.shape, dtype=torch.float32)


# Backward is traced too, so its launch is an op of its own.
@magi_register_custom_op("example::add_rms_norm_backward", infer_output_meta_fn=like_backward)
def launch_backward(
    by_normed: Tensor, by_total: Tensor, total: Tensor, weight: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    inputs = [each.contiguous() for each in (by_normed, by_total, total, weight, scale)]
    outputs, width = like_backward(*inputs), total.shape[-1]
    backward_kernel[(scale.numel(),)](*inputs, *outputs, width, BLOCK=triton.next_power_of_2(width))
    return outputs


def save(ctx, inputs, output):
    ctx.save_for_backward(output[1], inputs[2], output[2])
    ctx.mark_non_differentiable(output[2])


def backward(ctx, by_normed, by_total, by_scale):
    total, weight, scale = ctx.saved_tensors
    by_input, by_weight = launch_backward(by_normed, by_total, total, weight, scale)
    return by_input, by_input, by_weight.reshape(-1, weight.numel()).sum(0).to(weight.dtype), None


def launch_forward(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [each.contiguous() for each in (x, residual, weight)]
    outputs, width = like_forward(*inputs, eps), x.shape[-1]
    forward_kernel[(outputs[2].numel(),)](*inputs, *outputs, width, eps, BLOCK=triton.next_power_of_2(width))
    return outputs


def register(name: str, is_subgraph_boundary: bool):
    return magi_register_custom_op(
        name,
        infer_output_meta_fn=like_forward,
        setup_context_fn=save,
        backward_fn=backward,
        is_repeatable=True,
        is_compute_sensitive=True,
        is_subgraph_boundary=is_subgraph_boundary,
    )(launch_forward)


def in_torch(x, residual, weight, eps):
    return nn.functional.rms_norm(x + residual, weight.shape, weight, eps), x + residual, None


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor, add_rms_norm) -> Tensor:
        normed, total, _ = add_rms_norm(self.first(x), x, self.gain, 1e-6)
        return total + self.second(normed).tanh()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = magi_compile(Block(48).to(device))
    for op in (register("example::add_rms_norm", False), register("example::add_rms_norm_boundary", True)):
        for rows in (5, 9):
            x = torch.randn(rows, 48, device=device)
            outputs = block(x, op), block.forward.original(x, in_torch)
            gradients = [torch.autograd.grad(y.square().sum(), list(block.parameters())) for y in outputs]
            torch.testing.assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]), rtol=1e-3, atol=1e-3)
    print("Outputs and gradients match torch's own RMSNorm.")
    print(explain(block))
