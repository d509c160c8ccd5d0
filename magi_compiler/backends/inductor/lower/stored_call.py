"""Putting a generated function into an artifact, with its constants and its cubins."""

from typing import Any

from magi_compiler._torch import state
from magi_compiler._torch.inductor import codegen
from magi_compiler.backends.inductor.lower.extract_call import ExtractedCall
from magi_compiler.fingerprint.digests import digest
from magi_compiler.fingerprint.literals import to_source
from magi_compiler.runtime.program import Artifact
from magi_compiler.tensors import flat


def add(artifact: Artifact, bare: codegen.BareCall, call: ExtractedCall) -> dict[str, Any]:
    """Add a generated function's constants and cubins to the artifact's files, and return the rest as JSON data."""
    stored = {"source": call.source, "kernels": call.kernels, "constants": add_constants(artifact, bare), "gpu": None}
    if (gpu := bare.gpu) is None:
        return stored
    kernels = {}
    for name, kernel in gpu.kernels.items():
        files = [f"cubin {digest(each.cubin.hex())}" for each in kernel.candidates]
        named = {}
        for file, each in zip(files, kernel.candidates, strict=True):
            artifact.files[file], named[each.name] = each.cubin, (file, each.source, each.launch)
        kernels[name] = {"name": f"{name} #{digest(*files)[:8]}", "candidates": named, "written": kernel.written}
    constants = [name for name, tensor in bare.constants.items() if tensor.is_cuda]
    return {**stored, "gpu": {**vars(gpu), "kernels": kernels, "constants": constants}}


def add_constants(artifact: Artifact, bare: codegen.BareCall) -> dict[str, tuple[str, str]]:
    """Add the constants' bytes to the artifact's files. Returns each one's file and layout, by its name in the code."""
    stored = {}
    for name, tensor in bare.constants.items():
        file = f"constant {len(artifact.files)}"
        artifact.files[file] = state.bytes_of(flat(tensor))
        stored[name] = (file, to_source((tensor.dtype, tuple(tensor.shape), tensor.stride())))
    return stored
