"""The registry of kernels. It is internal, and not a part of the public API.

To add a kernel, put a file below `cpu/` with a subclass of `Kernel`, such as of `GemmKernel`, under
`@register`. Every call site of its operation then offers it to the autotuner. For a GPU, see `cuda/`.
"""

import abc
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from magi_compiler.kernels.operations import FusedConvolution, Gemm

REFERENCE = "ATen"  # the kernel that takes all operands, and whose result the others must match

# The extension module built from each kernel's source, by the source's file name. On a GPU, the device's `Cubins`.
Libraries = Mapping[str, Any]
CUBINS = "cubins"
IntoFunction = Callable[[Tensor | None, Tensor, Tensor, Tensor], Any]  # (bias, left, right, out)


class Operation(Protocol):
    """A record of what is known of the operands at one call site. `operations.py` has them."""

    @property
    def is_plain(self) -> bool:
        """Whether kernels other than the reference may be considered for these operands."""

    @property
    def device(self) -> str:
        """The type of the operands' device. Only the reference and the kernels for that device are offered."""


_Operation = TypeVar("_Operation", bound=Operation)
_KernelClass = TypeVar("_KernelClass", bound="type[Kernel[Any]]")


class Kernel(abc.ABC, Generic[_Operation]):
    """One way to compute an operation. A call site asks `takes`, and then keeps the function that `bind` returns.

    `source` names a C++ file that is built with the pieces and stored with them. It ends with `MAGI_MODULE`, from
    module.h. The module arrives as `self.library`, for a `NativeFunction`, and the kernel is not offered if the build
    failed.
    """

    name: ClassVar[str]  # as the report and the stored choices show it
    operation: ClassVar[type]
    device: ClassVar[str] = "cpu"
    source: ClassVar[Path | None] = None

    def __init__(self, library: Any, variant: Any = None) -> None:
        self.library, self.variant = library, variant

    @classmethod
    def library_name(cls) -> str | None:
        """The key in `Libraries` of what this kernel cannot run without."""
        return None if cls.source is None else cls.source.name

    @classmethod
    def variants(cls, operation: _Operation) -> Sequence[Any]:
        """The settings to try, such as block sizes. Each is a candidate, whose name ends with its `str`."""
        return [None]

    def start_loading(self) -> None:
        """Start building what the bound functions need, so that several candidates are built at once."""

    def load(self) -> bool:
        """Wait for what the bound functions need, and return whether they can run."""
        return True

    @abc.abstractmethod
    def takes(self, operation: _Operation) -> bool:
        """Whether this kernel is known to be right for such operands. Only asked if `operation.is_plain`."""

    @abc.abstractmethod
    def bind(self, operation: _Operation) -> Callable[..., Any]:
        """The function that computes the operation. It runs on every call, so work out here whatever is fixed."""


def gate_and_add(result: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
    """`result * gate + residual`, in place."""
    result = result if gate is None else result.mul_(gate)
    return result if residual is None else result.add_(residual)


class GemmKernel(Kernel[Gemm]):
    """A kernel for a matrix product, with an optional bias and activation as its epilogue."""

    operation = Gemm
    # Optionally, makes the copy of a frozen weight that the kernel's function then gets in the weight's place.
    pack: Callable[[Tensor], Tensor] | None = None

    @abc.abstractmethod
    def bind(self, gemm: Gemm) -> Callable[..., Tensor]:
        """The function of (x, weight, bias)."""

    def bind_gated(self, gemm: Gemm) -> Callable[..., Tensor]:
        """The function of (x, weight, bias, gate, residual) that gives `result * gate + residual`. Each may be None."""
        function = self.bind(gemm)
        return lambda x, weight, bias, gate, residual: gate_and_add(function(x, weight, bias), gate, residual)

    def bind_siblings(self, gemms: Sequence[Gemm]) -> Callable[..., list[Tensor]]:
        """The function of (x, weights, biases) that gives the results of several GEMMs that share the input x."""
        functions = list(map(self.bind, gemms))
        return lambda x, weights, biases: [f(x, w, b) for f, w, b in zip(functions, weights, biases, strict=True)]

    def bind_masked(self, gemms: Sequence[Gemm]) -> Callable[..., list[Tensor]]:
        """The function of (x, weights, biases, dead, gate, residual), which multiplies only the rows that are live."""
        siblings = self.bind_siblings(gemms)

        def function(x: Tensor, weights: Any, biases: Any, dead: Tensor, *extras: Tensor | None) -> list[Tensor]:
            if dead.any():
                live = dead.logical_not().nonzero().flatten()
                parts = siblings(x[live], weights, biases)
                results = [x.new_zeros(len(x), part.size(1)).index_copy_(0, live, part) for part in parts]
            else:
                results = siblings(x, weights, biases)
            return [gate_and_add(result, *extras) for result in results]

        return function

    def bind_grouped(self, gemm: Gemm) -> Callable[..., Tensor]:
        """The function of (x, weights, ends) that multiplies each range of x's rows by its own k by n weight."""
        multiply = self.bind(gemm)

        def function(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
            result, bounds = x.new_zeros(len(x), gemm.n), [0, *ends.tolist()]
            for weight, rows in zip(weights, map(slice, bounds, bounds[1:]), strict=True):
                if len(part := x[rows]):
                    result[rows] = multiply(part, weight.t(), None)
            return result

        return function

    def bind_side_by_side(self, gemms: Sequence[Gemm], has_biases: bool) -> Callable[..., Tensor]:
        """Bind GEMMs that share an input and concatenate their results by columns. The list of biases may be empty."""
        siblings, absent = self.bind_siblings(gemms), [None] * len(gemms)
        return lambda x, weights, biases: torch.cat(siblings(x, weights, biases if has_biases else absent), 1)

    def bind_into(self, gemm: Gemm) -> IntoFunction:
        """The function that writes `left @ right + bias` into `out`, for training. Override it to save the copy."""
        function = self.bind(gemm)
        return lambda bias, left, right, out: out.copy_(function(left, right.t(), bias))


class FusedConvolutionKernel(Kernel[FusedConvolution]):
    """A kernel for a convolution with a batch norm, a residual sum and an activation as its epilogue."""

    operation = FusedConvolution


_registered: dict[tuple[type, str, str], type[Kernel[Any]]] = {}


def register(kernel: _KernelClass) -> _KernelClass:
    _registered[kernel.operation, kernel.device, kernel.name] = kernel
    return kernel


def offered(operation: Operation, libraries: Libraries) -> dict[str, Any]:
    """The kernels that take these operands, by name. The reference implementation comes first."""
    found = {}
    for each in _serving(type(operation), operation.device):
        needed = each.library_name()
        library = None if needed is None else libraries.get(needed)
        is_usable = each.device == operation.device and (needed is None or library is not None)
        if each.name == REFERENCE or (operation.is_plain and is_usable):
            for variant in each.variants(operation):
                if (kernel := each(library, variant)).takes(operation):
                    found[each.name if variant is None else f"{each.name} {variant}"] = kernel
    return found


def sources(operation: type) -> list[Path]:
    """The C++ files that a piece with call sites of this operation needs built."""
    return list(dict.fromkeys(each.source for each in _serving(operation, "cpu") if each.source is not None))


def _serving(operation: type, device: str) -> list[type[Kernel[Any]]]:
    """The kernels registered for an operation, sorted, since their order is in the key of a stored choice."""
    _import_implementations("cpu/*/*.py")  # which include the reference implementations
    if device == "cuda":
        _import_implementations("cuda/*.py")
    found = [each for each in _registered.values() if each.operation is operation]
    return sorted(found, key=lambda each: (each.name != REFERENCE, each.source is not None, each.name))


@functools.cache
def _import_implementations(pattern: str) -> None:
    folder = Path(__file__).parent
    for file in folder.glob(pattern):
        if file.stem.isidentifier() and not file.stem.startswith("_"):
            importlib.import_module(".".join([__package__, *file.parent.relative_to(folder).parts, file.stem]))
