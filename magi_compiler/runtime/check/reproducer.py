"""Writing a script that reproduces a miscompile. It has the graph and the operands' metadata, but not their data."""

import os
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from magi_compiler import tensors
from magi_compiler._version import __version__
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import Reference
from magi_compiler.runtime.check.blame import with_sizes_from_operands
from magi_compiler.runtime.program import Baseline
from magi_compiler.runtime.script import to_python

_SCRIPT = """\
{heading}
# Seen with torch {torch} and magi_compiler {version}. The operands are random, in the range of the real ones.

import torch

from magi_compiler import explain, magi_compile, verify
from magi_compiler.fingerprint.literals import NAMESPACE
from magi_compiler.fingerprint.references import Reference, resolve, resolve_name

globals().update(NAMESPACE)
{names}


{function}

def operand(sizes, strides, dtype, device, low, high, requires_grad):
    length = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides) if size)
    values = low + torch.rand(length, dtype=torch.double) * (high - low)
    values = values if dtype.is_floating_point or dtype.is_complex else values.round()
    return values.to(device, dtype).as_strided(sizes, strides).requires_grad_(requires_grad)


def uncached(config):
    config.disable_cache = True


torch.manual_seed(0)
args = [
{args}
]
with {modes}:
    target = magi_compile(run, dynamic_arg_dims={dims}, config_patch=uncached)
    print(result := verify(target, *args))
    if result:  # only the check of pieces compares strides, and which gradients share memory
        target(*args)
raise SystemExit(not result or any("differs from eager" in note for note in explain(target).notes))
"""


def write(baseline: Baseline, args: Sequence[Any], fault: str) -> str:
    script, sizes = with_sizes_from_operands(baseline, args), set(args[: baseline.symbols])
    dims = {
        f"v{at}": dynamic
        for at, each in enumerate(args)
        if type(each) is torch.Tensor and tensors.has_memory(each)
        if (dynamic := [dim for dim, size in enumerate(each.shape) if size in sizes])
    }
    modes = [f"torch.set_grad_enabled({baseline.needs_grad})"]
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        modes.append(f"torch.autocast({device!r}, {torch.get_autocast_dtype(device)})")
    operands = (_operand(each, at in baseline.written) for at, each in enumerate(args))
    return _SCRIPT.format(
        heading=textwrap.fill(
            f"A piece was refused, because {fault}.", 120, initial_indent="# ", subsequent_indent="# "
        ),
        torch=torch.__version__,
        version=__version__,
        names="\n".join(f"{name} = {_source(each)}" for name, each in script.names.items()),
        function=to_python(script),
        args="\n".join(f"    {each}," for each in operands),
        modes=", ".join(modes),
        dims=dims or None,
    )


def _source(reference: Reference) -> str:
    return f"resolve_name({reference.payload!r})" if reference.kind == "name" else f"resolve({reference!r}, [])"


def _operand(value: Any, is_written: bool) -> str:
    if not tensors.has_memory(value):
        return try_source(value) or f"NotImplemented,  # give a {type(value).__name__} here"
    real = value.detach().real if value.is_complex() else value.detach()
    real = real.float() if real.itemsize < 4 else real if real.is_floating_point() else real.double()
    has_values = real.numel() and not real.is_meta
    low, high = (float(each) for each in real.nan_to_num(0, 0, 0).aminmax()) if has_values else (0.0, 0.0)
    form = f"{tuple(value.shape)}, {value.stride()}, {value.dtype}, {str(value.device)!r}"
    made = f"operand({form}, {low:.9g}, {high:.9g}, {value.requires_grad})"
    return f"{made}.clone()" if is_written and not value.is_leaf else made


def save(text: str, folder: Path | None) -> str:
    """Write the script to a new file in the folder, or else a temporary one. Returns a sentence that says where."""
    try:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".py", "magi_fault_", folder)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        return f"A script that reproduces it could not be written ({error.strerror})."
    return f"The script {path} reproduces it."
