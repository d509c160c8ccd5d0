"""The registry of kernels. It is internal, and not a part of the public API.

To add a kernel, put a file in `implementations/` with a subclass of `GemmKernel` or `ConvolutionKernel` under
`@register`. Every call site of that operation then offers it to the autotuner, in inference and in training.
"""

import abc
import functools
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from magi_compiler.kernels.operations import Convolution, Gemm

REFERENCE = "ATen"  # the kernel that takes all operands, and whose result the others must match

Libraries = Mapping[str, Any]  # the extension module built from each kernel's source, by the source's file name
IntoFunction = Callable[[Tensor | None, Tensor, Tensor, Tensor], Any]  # (bias, left, right, out)
_Operation = TypeVar("_Operation", Gemm, Convolution)
_KernelClass = TypeVar("_KernelClass", bound="type[Kernel[Any]]")


class Kernel(abc.ABC, Generic[_Operation]):
    """One way to compute an operation. A call site asks `takes`, and then keeps the function that `bind` returns.

    `source` names a C++ file that is built with the pieces and stored with them. It must define the extension module
    `magi_kernels` with a `set_data_pointer_function`, as in_place.cpp does. The module arrives as `self.library`, and
    the kernel is not offered if the build failed.
    """

    name: ClassVar[str]  # as the report and the stored choices show it
    operation: ClassVar[type]
    source: ClassVar[Path | None] = None

    def __init__(self, library: Any) -> None:
        self.library = library

    @abc.abstractmethod
    def takes(self, operation: _Operation) -> bool:
        """Whether it is known to be right for such operands. It is asked only if `operation.is_plain`."""

    @abc.abstractmethod
    def bind(self, operation: _Operation) -> Callable[..., Tensor]:
        """The function that computes the operation. It runs on every call, so work out here whatever is fixed."""


class GemmKernel(Kernel[Gemm]):
    """A kernel for a matrix product, with an optional bias and activation as its epilogue."""

    operation = Gemm
    # Optionally, makes the copy of a frozen weight that the kernel's function then gets in the weight's place.
    pack: Callable[[Tensor], Tensor] | None = None

    def bind_into(self, gemm: Gemm) -> IntoFunction:
        """The function that writes `left @ right + bias` into `out`, for training. Override it to save the copy."""
        function = self.bind(gemm)
        return lambda bias, left, right, out: out.copy_(function(left, right.t(), bias))


class ConvolutionKernel(Kernel[Convolution]):
    """A kernel that can stand where Inductor calls `torch.convolution`."""

    operation = Convolution


_registered: dict[tuple[type, str], type[Kernel[Any]]] = {}


def register(kernel: _KernelClass) -> _KernelClass:
    _registered[kernel.operation, kernel.name] = kernel
    return kernel


def offered(operation: Gemm | Convolution, libraries: Libraries) -> dict[str, Any]:
    """Each kernel that takes these operands, by name. The reference comes first."""
    found = {}
    for each in _serving(type(operation)):
        library = None if each.source is None else libraries.get(each.source.name)
        if each.name == REFERENCE or (operation.is_plain and (each.source is None or library is not None)):
            if (kernel := each(library)).takes(operation):
                found[each.name] = kernel
    return found


def sources(operation: type) -> list[Path]:
    """The C++ files that a piece with call sites of this operation needs built."""
    return list(dict.fromkeys(each.source for each in _serving(operation) if each.source is not None))


def _serving(operation: type) -> list[type[Kernel[Any]]]:
    """The order is in the key of a stored choice, so it must not depend on the order of imports."""
    _import_implementations()
    found = [each for each in _registered.values() if each.operation is operation]
    return sorted(found, key=lambda each: (each.name != REFERENCE, each.source is not None, each.name))


@functools.cache
def _import_implementations() -> None:
    for file in os.listdir(Path(__file__).with_name("implementations")):
        name, suffix = os.path.splitext(file)
        if suffix == ".py" and name.isidentifier() and not name.startswith("_"):
            importlib.import_module(f"{__package__}.implementations.{name}")
