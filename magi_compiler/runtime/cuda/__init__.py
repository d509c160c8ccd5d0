"""CUDA graphs and weight offload. All that they ask of a GPU goes through `devices`."""
