"""A sweep over the architectures of transformers, diffusers and timm. See `python benchmarks/architectures --help`."""
