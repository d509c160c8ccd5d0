"""Helpers for the tests of our Triton kernels."""

import re
import subprocess
import tempfile

import torch

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.cuda.cubins import Cubins


def gpu_libraries(tuner=None):
    """What `registry.offered` and a call site need for the current device. By default, nothing is stored."""
    tuner = tuner or Tuner(lambda question: None, lambda question, choice: None)
    return {registry.CUBINS: Cubins(tuner, torch.cuda.current_device())}


def assert_builds_without_spills(kernel, capabilities=(80, 90)):
    """Build each cubin of a `TritonKernel` that has been bound, for these architectures, and read its use of memory."""
    from triton import knobs

    assert kernel.launchers
    for build in (each.build for each in kernel.launchers):
        for capability in capabilities:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(build.compile(capability).binary)
                file.flush()
                usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
            assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], (build, capability, usage)
