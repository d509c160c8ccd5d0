"""A block that uses `flex_attention`, with a score function and a block mask. The second run compiles nothing."""

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from magi_compiler import explain, magi_compile


def sliding_window(batch, head, query, key):
    return (query >= key) & (query - key < 32)


class Block(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("slopes", 2.0 ** -torch.arange(1, heads + 1))

    def forward(self, x: Tensor, mask: BlockMask) -> Tensor:
        def with_distance(score, batch, head, query, key):
            return score - self.slopes[head] * (query - key)

        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        return x + self.out(flex_attention(q, k, v, with_distance, mask).transpose(1, 2).flatten(2))


torch.manual_seed(0)
block = magi_compile(Block())
mask = create_block_mask(sliding_window, None, None, 256, 256, device="cpu")
with torch.no_grad():
    for batch in (2, 3):
        x = torch.randn(batch, 256, 64)
        torch.testing.assert_close(block(x, mask), block.forward.original(x, mask), rtol=1e-3, atol=1e-3)
print(explain(block))
