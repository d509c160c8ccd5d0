"""Train a small transformer whose attention is a custom op. Run it twice: the second run compiles nothing."""

import torch
from torch import Tensor, nn

from magi_compiler import explain, magi_compile, magi_register_custom_op


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def attention_backward(ctx, grad):
    q, k, v = ctx.saved_tensors
    weights = (q @ k.mT).softmax(-1)
    by_weight = grad @ v.mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
    return by_score @ k, by_score.mT @ q, weights.mT @ grad


@magi_register_custom_op(setup_context_fn=save_inputs, backward_fn=attention_backward, is_subgraph_boundary=True)
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT).softmax(-1) @ v  # any kernel can stand here: the compiler does not look inside


@magi_compile(dynamic_arg_dims={"x": 1})
class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(attention(*self.qkv(self.norm(x)).chunk(3, dim=-1)))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), *(Block(32) for _ in range(6)), nn.Linear(32, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(60):
    tokens = torch.randn(16, 5 + step % 7, 8)
    loss = (model(tokens) - tokens.mean(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 19:
        print(f"step {step + 1}: loss {loss.item():.4f}")
print(explain(Block))
