"""Calling an entry point of one of our C++ kernels. `cpu/common/abi.h` says what an entry point receives."""

import copy
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.generated import empty_strided_cpu


class NativeFunction:
    """An entry point with its parameters. Python calls it like the op, and C calls `address` with `parameters`.

    Args:
        parameters: each is passed as an int64, or as the bits of a double.
        outputs: given the op's arguments, returns a new tensor or list of tensors for the entry point to fill. It is
            None if the last arguments are the outputs.
        reference: takes the op's arguments, and runs whenever the entry point declines them.
    """

    def __init__(
        self,
        library: Any,
        entry: str,
        parameters: Sequence[int | float],
        outputs: Callable[..., Any] | None,
        reference: Callable[..., Any],
    ) -> None:
        self.address: int = library.address(entry)
        if self.address is None:
            raise LookupError(f"The kernel library has no entry point {entry!r}.")
        self.parameters = struct.pack("".join("d" if isinstance(p, float) else "q" for p in parameters), *parameters)
        self.reference, self._outputs, self._library, self._run = reference, outputs, library, library.run

    def __call__(self, *arguments: Any) -> Any:
        result = () if self._outputs is None else self._outputs(*arguments)
        operands: list[Tensor | None] = []
        for each in (*arguments, result):
            if isinstance(each, (list, tuple)):
                operands += each
            else:
                operands.append(each)
        if self._run(self.address, self.parameters, torch.get_num_threads(), *operands):
            return result
        return self.reference(*arguments)

    def reusing_outputs(self, *arguments: Any) -> "NativeFunction":
        """A copy for autotuning that reuses one set of outputs, so that, as in a model, it pays for no page faults."""
        copied = copy.copy(self)
        if self._outputs is not None:
            result = self._outputs(*arguments)
            copied._outputs = lambda *_: result
        return copied


def dtype_name(dtype: torch.dtype) -> str:
    """The dtype's name without "torch.", which is also the name of the entry point for that dtype."""
    return str(dtype).removeprefix("torch.")


def empty_matrix(x: Tensor, columns: int) -> Tensor:
    """A row-major matrix with the rows and dtype of `x`."""
    return empty_strided_cpu((x.size(0), columns), (columns, 1), x.dtype)  # type: ignore[no-any-return]
