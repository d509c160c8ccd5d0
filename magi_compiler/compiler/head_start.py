"""Building our matmul kernels while the trace runs, since tracing leaves the other cores idle."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from magi_compiler.backends.inductor.backend import InductorBackend
from magi_compiler.backends.protocol import Backend


def give(backend: Backend, arguments: Iterable[Any]) -> None:
    """Start building our matmul kernels in the background, if an argument holds a CPU `nn.Linear`."""
    modules = (each for value in arguments if isinstance(value, nn.Module) for each in value.modules())
    weights = (weight for each in modules if isinstance(each, nn.Linear) for weight in each.parameters(recurse=False))
    if isinstance(backend, InductorBackend) and (dtypes := {weight.dtype for weight in weights if weight.is_cpu}):
        backend.start_matrix_kernels({torch.get_autocast_dtype("cpu")} if torch.is_autocast_enabled("cpu") else dtypes)
