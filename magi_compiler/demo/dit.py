"""A diffusion transformer with adaLN blocks. Its attention can be a custom op at which the graph is cut."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention on tensors of shape (batch, tokens, heads, head width)."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def register_attention() -> Any:
    from magi_compiler import magi_register_custom_op

    return magi_register_custom_op("magi_demo::attention", is_subgraph_boundary=True)(attention)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention: Callable[..., Tensor] = attention
        self.modulation = nn.Linear(width, 6 * width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.q_norm, self.k_norm = (nn.RMSNorm(width // heads, eps=1e-6) for _ in range(2))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(condition)).unsqueeze(1).chunk(6, dim=-1)
        h = self.norm(x) * (1 + scale1) + shift1
        q, k, v = (project(h).unflatten(-1, (self.heads, -1)) for project in (self.q, self.k, self.v))
        x = x + gate1 * self.out(self.attention(self.q_norm(q), self.k_norm(k), v).flatten(-2))
        h = self.norm(x) * (1 + scale2) + shift2
        return x + gate2 * self.down(F.gelu(self.up(h)))  # type: ignore[no-any-return]


class DiT(nn.Module):
    def __init__(self, depth: int = 24, width: int = 384, heads: int = 6) -> None:
        super().__init__()
        self.width = width
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, width)

    def use_attention(self, op: Callable[..., Tensor]) -> None:
        for block in self.blocks:
            block.attention = op  # type: ignore[assignment]

    def example(self, batch: int, tokens: int) -> dict[str, Tensor]:
        return {"x": torch.randn(batch, tokens, self.width), "condition": torch.randn(batch, self.width)}

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return self.head(self.norm(x))  # type: ignore[no-any-return]
