"""The kernels for linear layers on a few rows, whose time goes into launches and one read of the weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch.cuda_launch import ALIGNMENT
from magi_compiler.kernels.cuda.cubins import Build, TritonKernel, pointer
from magi_compiler.kernels.operations import EPILOGUES, MAX_PROJECTIONS, Projections
from magi_compiler.kernels.registry import REFERENCE, Kernel, gate_and_add, register

_MOST_ROWS = 256  # beyond these, arithmetic is the limit, and cuBLAS is better at it
_ENOUGH_PROGRAMS = 120  # about one for each multiprocessor
_SHARED_BYTES = 144 * 1024  # for the tiles in flight, which an A100 can hold too


def _normed(x: Tensor, norm: Tensor | None, epsilon: float | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, norm.shape, norm, epsilon)


def _reference(operation: Projections) -> Callable[..., Any]:
    epilogues = [EPILOGUES[name] for name in operation.epilogues]

    def function(x: Tensor, norm: Tensor | None, weights: Any, biases: Any, *extras: Tensor | None) -> Any:
        x, layers = _normed(x, norm, operation.epsilon), zip(epilogues, weights, biases, strict=True)
        results = [epilogue(F.linear(x, weight, bias)) for epilogue, weight, bias in layers]
        if operation.is_product:
            results = [results[0].mul_(results[1])]
        return results if len(results) > 1 else gate_and_add(results[0], *extras)

    return function


@register
class AtenProjections(Kernel[Projections]):
    name, operation, device = REFERENCE, Projections, "cuda"

    def takes(self, operation: Projections) -> bool:
        return True

    def bind(self, operation: Projections) -> Callable[..., Any]:
        return _reference(operation)


class Blocks(NamedTuple):
    """The tile of one program, and how it is run."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    is_norm_apart: bool = False  # whether ATen does the norm first. Otherwise every program repeats it

    def __str__(self) -> str:
        text = f"{self.m}x{self.n}x{self.k} warps={self.warps} stages={self.stages}"
        return f"{text} after the norm" if self.is_norm_apart else text


def _for_one_row(operation: Projections) -> list[Blocks]:
    """Many small programs, each of which asks for all its weights at once, keep the most reads in flight."""
    depth, weights = 1 << (operation.k - 1).bit_length(), 2 if operation.is_product else 1
    tiles = [(4, 2048, 8), (2, 2048, 4), (8, 512, 4)]
    return [Blocks(1, n // weights, min(k, depth), warps, 1) for n, k, warps in tiles]


def _for_several_rows(operation: Projections) -> list[Blocks]:
    """Every program reads all of x, so tiles are as wide as still gives each multiprocessor one."""
    m, columns = min(max(operation.rows, 16), 64), sum(operation.result_widths)
    widest = next((n for n in (64, 32) if columns // n >= _ENOUGH_PROGRAMS), 16)
    found = []
    for n, shared_bytes in ((widest, _SHARED_BYTES), (32 if widest != 32 else 64, _SHARED_BYTES // 2)):
        k = min(128 if max(m, n) == 64 else 256, max(1 << (operation.k - 1).bit_length(), 16))
        tile_bytes = (m + n * (2 if operation.is_product else 1)) * k * operation.dtype.itemsize
        found.append(Blocks(m, n, k, 4, min(max(shared_bytes // tile_bytes, 2), 6), operation.epsilon is not None))
    if operation.epsilon is not None and operation.dtype is torch.bfloat16 and m <= 32:  # float16 could overflow
        found.append(found[0]._replace(is_norm_apart=False))
    return found


@register
class TritonProjections(TritonKernel[Projections]):
    """One launch for the norm, all the layers and their epilogues, which reads each weight where it lies."""

    name, operation = "Triton", Projections

    @classmethod
    def variants(cls, operation: Projections) -> Sequence[Blocks]:
        return _for_one_row(operation) if operation.rows == 1 else _for_several_rows(operation)

    def takes(self, operation: Projections) -> bool:
        are_alike = operation.is_product or len({*zip(operation.epilogues, operation.has_biases, strict=True)}) == 1
        return (
            operation.dtype in (torch.bfloat16, torch.float16)
            and operation.k * operation.dtype.itemsize % ALIGNMENT == 0
            and len(operation.widths) <= MAX_PROJECTIONS
            and are_alike
            and operation.rows <= _MOST_ROWS
            and 0 < min(operation.k, *operation.widths) <= max(operation.k, *operation.widths) < 2**31 // _MOST_ROWS
        )

    def bind(self, operation: Projections) -> Callable[..., Any]:
        blocks, widths, reference = self.variant, operation.result_widths, _reference(operation)
        launch, programs = self.launcher(self._build(operation)), sum(-(-width // blocks.n) for width in widths)

        def function(x: Tensor, norm: Tensor | None, weights: Any, biases: Any, *extras: Tensor | None) -> Any:
            vectorised = [x, *weights] if norm is None else [x, norm, *weights]
            others = [each for each in (*biases, *extras) if each is not None]
            is_aligned = not any(each.data_ptr() % ALIGNMENT for each in vectorised)
            if not (is_aligned and all(map(Tensor.is_contiguous, vectorised + others))):
                return reference(x, norm, weights, biases, *extras)
            if blocks.is_norm_apart:
                vectorised = [_normed(x, norm, operation.epsilon), *weights]
            rows = x.size(0)
            results = [x.new_empty(rows, width) for width in widths]
            launch(programs, -(-rows // blocks.m), 1, rows, *vectorised, *others, *results)
            return results if len(results) > 1 else results[0]

        return function

    def _build(self, operation: Projections) -> Build:
        blocks, aligned, unaligned = self.variant, pointer(operation.dtype), pointer(operation.dtype, is_aligned=False)
        slots, has_norm = range(MAX_PROJECTIONS), operation.epsilon is not None and not blocks.is_norm_apart
        widths, has_biases = (*operation.result_widths, 0, 0), (*operation.has_biases, False, False)
        tensors = {
            "x": aligned,
            "norm": aligned if has_norm else None,
            **{f"weight{slot}": aligned if slot < len(operation.widths) else None for slot in slots},
            **{f"bias{slot}": unaligned if has_biases[slot] else None for slot in slots},
            "gate": unaligned if operation.has_gate else None,
            "residual": unaligned if operation.has_residual else None,
            **{f"out{slot}": aligned if widths[slot] else None for slot in slots},
        }
        constants = {
            **{name: None for name, kind in tensors.items() if kind is None},
            **{f"N{slot}": widths[slot] for slot in slots},
            **{"K": operation.k, "EPSILON": operation.epsilon if has_norm else None},
            **{"EPILOGUE0": operation.epilogues[0], "EPILOGUE1": operation.epilogues[-1]},
            **{"BLOCK_M": blocks.m, "BLOCK_N": blocks.n, "BLOCK_K": blocks.k},
        }
        types = {"m": "i32", **{name: kind for name, kind in tensors.items() if kind is not None}}
        return Build("projections.project", types, constants, blocks.warps, blocks.stages)
