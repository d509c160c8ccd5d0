"""Our kernels for CUDA devices, and how they are built, stored, launched and timed.

To add a Triton kernel:

1. Put its `@triton.jit` function in a file of `jit/`. Only a build imports that folder, so a restart needs no Triton.
2. Put a subclass of `cubins.TritonKernel` in a file of this folder, under `@register`. Its `variants` are the block
   sizes to try. Each costs a build in a cold start, so keep them few. Its `bind` calls `self.launcher` for each cubin
   that the function will need, and the function allocates its results and calls those launchers.
3. In the call site, choose with `Site.autotune_on_gpu`. Name "cuda" in the row of the site's pass in
   `passes/manager.py`.
4. Test it against float64 on the stand-in, and with `assert_builds_without_spills` from `tests/gpu_kernels.py`.

A kernel that calls a library, such as cuDNN, is an ordinary `Kernel` whose `device` is "cuda".
"""
