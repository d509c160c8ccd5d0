"""The Triton source of our kernels. Only `_torch.triton.compile_kernel` imports these files."""
