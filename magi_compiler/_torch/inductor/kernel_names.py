"""Keeping the names of Inductor's Triton kernels short enough for torch's own launcher."""

from torch._inductor.codegen import triton

from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

_LONGEST = 120  # of the part that lists the fused ops. A number after it keeps the names apart


@repair(SPEED, "test_inference_and_training_restart_with_no_compiler_and_no_tuning")
def shortened() -> Patches:
    """Truncate the names of fused kernels.

    Triton cuts a cubin's file name at 150 characters, and Inductor looks for it under the whole name. It then launches
    that kernel through Triton, which is slower and which a restart would have to import.
    """
    yield Wrap(triton, "get_fused_kernel_name", lambda name_of, *args: name_of(*args)[:_LONGEST])
