"""Serve one warmed model from several threads, with mixed sizes. A call that was not foreseen would run eagerly."""

import gc
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from magi_compiler import explain, magi_compile

THREADS, ROUNDS, CALLS = 4, 5, 100_000

torch.manual_seed(0)
torch.set_num_threads(1)  # each request gets one core
layers = [nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)) for _ in range(2)]
model = nn.Sequential(*layers).eval()
requests = [torch.randn(rows, 32) for rows in (1, 2, 3, 7, 16, 33, 64)]
with torch.no_grad():
    answers = [model(x) for x in requests]


def serve(first: int, count: int) -> None:
    with torch.inference_mode():
        for number in range(first, first + count):
            index = number * 5 % len(requests)
            assert (server(requests[index]) - answers[index]).abs().max() < 1e-4


def never_stall(config):
    config.compile_on_miss = False


# Warm the cache, as an image's build would. The server then only loads from it.
for patch in (None, never_stall):
    server = magi_compile(model, dynamic_arg_dims={"input": 0}, config_patch=patch)
    serve(0, len(requests))

memory = []
with ThreadPoolExecutor(THREADS) as pool:
    for _ in range(ROUNDS):
        list(pool.map(serve, range(THREADS), [CALLS // ROUNDS // THREADS] * THREADS))
        gc.collect()
        with open("/proc/self/statm") as status:
            memory.append((int(status.read().split()[1]) * resource.getpagesize(), sys.getallocatedblocks()))
resident, objects = (last - first for first, last in zip(memory[0], memory[-1], strict=True))
print(
    f"{CALLS:,} calls, all right. After the first round, memory grew by {resident // 1024} KiB and {objects} objects."
)
print(explain(server))
