"""Two stand-in H100s whose memory is the host's, for a CUDA build of torch on a machine with no GPU.

    python tests/cuda_stand_in -m pytest -m gpu

Torch's allocator, streams and graph pools, Inductor's CUDA code, Triton, ptxas and the launchers are the real ones.
Only the driver and the arithmetic are replaced. So it cannot show GPU time, most races between streams, the kernels of
cuBLAS, cuDNN and NCCL, or CUDA's random numbers: random ops draw from the CPU's generator.

It keeps these rules of CUDA's:

- A product takes cuBLAS's handle, and overwrites the workspace that torch has given it.
- A Triton kernel fails if it strays from allocated memory, and one of ours if it leaves its arguments' storages.
- Fused attention fails unless its heads and its bias start at multiples of 16 bytes.
- A replay fails if it uses memory that has been freed, unless that lies in the pool of a graph that is alive.
- A wait for the device voids a running capture. So does allocating memory or a handle, or destroying a graph.
- A capture or a replay that is not ordered after the one before it is counted as a race.

| File | Job |
|---|---|
| `__main__.py`, `site/` | Building the driver, and starting Python and its children on it |
| `driver.c`, `driver.py` | CUDA's runtime and driver, their counters, and the work that a capture records |
| `aten.py`, `attention.py` | ATen's CUDA kernels, run as CPU kernels on the same memory |
| `kernels.py` | Triton's kernels. Each cubin carries its IR, and a launch interprets that |
| `ir.py`, `interpreter.py` | Reading and running Triton's IR |
| `traffic.py` | Counting the bytes that kernels move, for `benchmarks/gpu_costs.py` |
"""
