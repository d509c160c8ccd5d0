"""CUDA graphs and weight offload.

`graphs.py` serves the modes that force CUDA graphs, and `auto.py` serves `CudaGraphMode.AUTO`. `streamer.py` prefetches
offloaded weights.
"""
