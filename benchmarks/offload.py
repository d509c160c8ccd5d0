"""Offload of a 14B-parameter model on a 24 GB card. SIMULATED: python benchmarks/offload.py [NAME...] [--json FILE]

The real runtime and schedules run against the tests' simulator, on tensors that have sizes but no memory. The clock is
the simulator's: a piece takes its FLOPs at the assumed rate, and a copy its bytes at the assumed bandwidth. The lower
bound is the larger of all the compute and all the copies.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from common import arguments, finish

from magi_compiler.config import OffloadConfig, OffloadPolicy
from magi_compiler.runtime.cuda.streamer import Streamer

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from simulator import Simulator

BLOCKS, WIDTH, HIDDEN = 40, 5120, 13824  # with self- and cross-attention, in bfloat16: 14.05B parameters
FLOPS, BANDWIDTH, CARD_BYTES, RESIDENT_RATIO = 150e12, 25e9, 24e9, 0.5
# Each model is a list of stages: the tokens, the width and the blocks of each. A U-Net trades tokens for width.
MODELS = {
    **{f"{tokens}-tokens": [(tokens, WIDTH, BLOCKS)] for tokens in (1024, 3072, 16384)},
    "u-net": [(65536, 1280, 2), (8192, 2560, 4), (1024, WIDTH, 24), (8192, 2560, 6), (65536, 1280, 3)],
}
WINDOW = 16384  # the most tokens that one token attends to


class SizesOnly(Simulator):
    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return True


def model(name: str) -> tuple[list[torch.Tensor], list[list[int]], list[float]]:
    """The weights, each turn's share of them, and each turn's seconds. Attention is a boundary op."""
    weights, turns, seconds = [], [], []
    for tokens, width in ((tokens, width) for tokens, width, blocks in MODELS[name] for _ in range(blocks)):
        for sizes in ([width] * 3, [], [width] * 5 + [width * HIDDEN // WIDTH] * 2):
            turns.append(list(range(len(weights), len(weights) + len(sizes))))
            weights += [
                torch.nn.Parameter(torch.empty(size, width, dtype=torch.bfloat16, device="meta")) for size in sizes
            ]
            seconds.append((2 * sum(sizes) or 4 * min(tokens, WINDOW)) * tokens * width / FLOPS)
    return weights, turns, seconds


def measure(name: str, policy: OffloadPolicy) -> dict[str, Any]:
    weights, turns, seconds = model(name)
    device = SizesOnly("meta", BANDWIDTH, weights_on_host=True)
    streamer = Streamer(
        turns, device, OffloadConfig(offload_policy=policy, gpu_resident_weight_ratio=RESIDENT_RATIO), False
    )
    for _ in range(3):  # the second call is timed by the runtime, and the third is measured here
        started, sent, device.intervals, device.memory = device.clock["compute"], device.uploaded_bytes, [], []
        with (stream := streamer.begin(weights)):
            for length in seconds:
                stream.fetch()
                device.work(length)
    step, bound = device.clock["compute"] - started, max(sum(seconds), (device.uploaded_bytes - sent) / BANDWIDTH)
    assert device.peak_bytes < CARD_BYTES
    return {
        "simulated_step_s": step,
        "lower_bound_s": bound,
        "percent_over": 100 * (step / bound - 1),
        "peak_weights_gb": device.peak_bytes / 1e9,
        "intervals": [(stream, start - started, end - started) for stream, start, end in device.intervals],
        "memory": [(time - started, size / 1e9) for time, size in device.memory],
    }


if __name__ == "__main__":
    given = arguments(__doc__, list(MODELS))
    finish(
        {name: {policy.name: measure(name, policy) for policy in OffloadPolicy} for name in given.names},
        given.json,
    )
