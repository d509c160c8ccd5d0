"""The kernels for linear layers on a GPU. On few rows, their time goes into launches and one read of the weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch.cuda_launch import ALIGNMENT, linear_with_tanh_gelu
from magi_compiler.kernels.cuda.cubins import Build, TritonKernel, pointer
from magi_compiler.kernels.operations import EPILOGUES, MAX_PROJECTIONS, Projections
from magi_compiler.kernels.registry import REFERENCE, Kernel, gate_and_add, register

_MOST_ROWS = 256  # beyond these, arithmetic is the limit, and cuBLAS is better at it
_LARGEST_SIDE = 2**22  # of a weight, so that offsets within a tile fit 32 bits
_TERMS_OF_A_WARP = 256  # when each of its threads loads 16 bytes
_OTHER_SHARED_BYTES = 8192  # that a program may need besides its tiles in flight


def _normed(x: Tensor, norm: Tensor | None, epsilon: float | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, norm.shape, norm, epsilon)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: str) -> Tensor:
    return EPILOGUES[epilogue](F.linear(x, weight, bias))


def _layer_by_layer(operation: Projections, layer: Callable[..., Tensor] = _linear) -> Callable[..., Any]:
    def function(x: Tensor, norm: Tensor | None, weights: Any, biases: Any, *extras: Tensor | None) -> Any:
        x = _normed(x, norm, operation.epsilon)
        results = [layer(x, *each) for each in zip(weights, biases, operation.epilogues, strict=True)]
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
        return _layer_by_layer(operation)


@register
class CublasLtProjections(Kernel[Projections]):
    """cuBLASLt's product with the bias and GELU as its epilogue. Its ReLU is not known to keep a NaN."""

    name, operation, device = "cuBLASLt", Projections, "cuda"

    def takes(self, operation: Projections) -> bool:
        return all(operation.has_biases) and {*operation.epilogues} == {"gelu_tanh"}

    def bind(self, operation: Projections) -> Callable[..., Any]:
        return _layer_by_layer(operation, lambda x, weight, bias, _: linear_with_tanh_gelu(x, weight, bias))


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
    found, weights = [], 2 if operation.is_product else 1
    for n, k in ((4, 2048), (2, 1024), (4, 512)):
        k = min(k, _power_of_two_from(operation.k))
        found.append(Blocks(1, n // weights, k, max(k // _TERMS_OF_A_WARP, 1), 1))
    return found


def _for_several_rows(operation: Projections) -> list[Blocks]:
    """Every program reads all of x, so tiles should be wide, but each multiprocessor should get one or two."""
    gpu, m, found = torch.cuda.get_device_properties(), min(max(operation.rows, 16), 64), []
    loads = {n: sum(operation.result_widths) / n / gpu.multi_processor_count for n in (16, 32, 64)}
    for n in (32, 64) if loads[32] > 1 else (16, 32):
        shared_bytes = gpu.shared_memory_per_multiprocessor // (2 if loads[n] > 1 else 1) - _OTHER_SHARED_BYTES
        depth = shared_bytes // ((m + n * (2 if operation.is_product else 1)) * operation.dtype.itemsize)
        k = min(next((k for k in (256, 128) if 4 * k <= depth), 64), _power_of_two_from(max(operation.k, 16)))
        found.append(Blocks(m, n, k, 4, min(depth // k, 6), is_norm_apart=operation.epsilon is not None))
    # In float16, x times the norm's weight could overflow. With a smaller k, Triton does not prefetch that weight.
    if operation.epsilon is not None and operation.dtype is torch.bfloat16 and m <= 32 and found[0].k == 256:
        found.append(found[0]._replace(is_norm_apart=False))
    return found


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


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
            and all(0 < side <= _LARGEST_SIDE for side in (operation.k, *operation.widths))
        )

    def bind(self, operation: Projections) -> Callable[..., Any]:
        blocks, widths, reference = self.variant, operation.result_widths, _layer_by_layer(operation)
        launch, programs = self.launcher(self._build(operation)), sum(-(-width // blocks.n) for width in widths)

        def function(x: Tensor, norm: Tensor | None, weights: Any, biases: Any, *extras: Tensor | None) -> Any:
            tensors = [each for each in (x, norm, *weights, *biases, *extras) if each is not None]
            for each in tensors:
                if each.data_ptr() % ALIGNMENT or not each.is_contiguous():
                    return reference(x, norm, weights, biases, *extras)
            if blocks.is_norm_apart:
                tensors[:2] = [_normed(x, norm, operation.epsilon)]
            rows = x.size(0)
            results = [x.new_empty(rows, width) for width in widths]
            launch(programs, -(-rows // blocks.m), 1, rows, *tensors, *results)
            return results if len(results) > 1 else results[0]

        return function

    def _build(self, operation: Projections) -> Build:
        blocks, aligned = self.variant, pointer(operation.dtype)
        slots, has_norm = range(MAX_PROJECTIONS), operation.epsilon is not None and not blocks.is_norm_apart
        widths, has_biases = (*operation.result_widths, 0, 0), (*operation.has_biases, False, False)
        tensors = {
            "x": aligned,
            "norm": aligned if has_norm else None,
            **{f"weight{slot}": aligned if slot < len(operation.widths) else None for slot in slots},
            **{f"bias{slot}": aligned if has_biases[slot] else None for slot in slots},
            "gate": aligned if operation.has_gate else None,
            "residual": aligned if operation.has_residual else None,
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
