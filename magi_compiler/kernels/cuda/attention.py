"""The kernels for attention on a GPU: eager's, ATen's other backends, and two of ours from `jit/attention.py`."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from magi_compiler._torch import attention_backends, cuda_launch
from magi_compiler._torch.generated import reinterpret_tensor
from magi_compiler.kernels.cpu.attention.fused_attention import AtenAttention, laid_out
from magi_compiler.kernels.cuda.cubins import Build, OneLaunch, TritonKernel, pointer
from magi_compiler.kernels.operations import GpuAttention, dense_strides
from magi_compiler.kernels.registry import REFERENCE, Kernel, register

FEW_QUERIES = 16  # `FewQueries` takes fewer than this, and `ManyQueries` the rest
MOST_SPLITS = 32
SPLIT_HEADER = 4  # the floats before a split's sum of values, in a row's scratch memory
ROW_HEADER = 4  # the integers before the bits of a packed row of the mask
SCANS = 32  # the blocks that search each head of k and v
_MOST_FLASH_BATCH = 65535  # it is a dim of that kernel's grid
_LEAST_SPLIT = 128  # keys
_TILE_BYTES = 2**14  # of keys, for few queries
STEP = 8  # the elements that the widths and strides are multiples of, so that each load takes 16 bytes


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys}"


@register
class AtenGpuAttention(Kernel[GpuAttention]):
    name = REFERENCE
    operation = GpuAttention

    def takes(self, operation: GpuAttention) -> bool:
        return True

    def bind(self, operation: GpuAttention) -> Callable[..., Tensor]:
        plain, is_causal = AtenAttention(None).bind(operation.attention), operation.attention.is_causal

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            # Eager may have had a copy, of repeated heads or one that Inductor drops. ATen's choice of a kernel allows
            # for heads that are not dense, but not for misaligned ones.
            q, k, v = (readable(each) if each.stride(3) == 1 else each for each in (q, k, v))
            if mask is not None and mask.is_floating_point() and mask.data_ptr() % cuda_launch.ALIGNMENT:
                mask = mask.clone()
            group = q.size(1) // max(k.size(1), 1)
            # Efficient attention, which is often the only fused kernel for a mask, needs the heads to be repeated.
            if group > 1 and attention_backends.backend_for(q, k, v, mask, is_causal) == attention_backends.MATH:
                k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            return plain(q, k, v, mask)

        return attend


@register
class FlashAttention(Kernel[GpuAttention]):
    """For prompts with no mask. Unlike cuDNN, which eager prefers on some GPUs, it needs no plan for a new shape."""

    name = "flash"
    operation = GpuAttention
    device = "cuda"

    def takes(self, operation: GpuAttention) -> bool:
        return _suits_backends(operation) and operation.widths[0] == operation.widths[1]

    def bind(self, operation: GpuAttention) -> Callable[..., Tensor]:
        attention, reference = operation.attention, AtenGpuAttention(None).bind(operation)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: None) -> Tensor:
            has_other_corner = attention.is_causal and q.size(2) != k.size(2)
            if has_other_corner or q.size(0) > _MOST_FLASH_BATCH or strides_if_plain(q, k, v, mask) is None:
                return reference(q, k, v, mask)
            result, *_ = attention_backends.FLASH(q, k, v, 0.0, attention.is_causal, scale=attention.scale)
            return laid_out(result, attention)

        return attend


@register
class CudnnAttention(Kernel[GpuAttention]):
    """cuDNN's attention for prompts, where eager prefers another backend. It takes no mask, as hidden rows differ."""

    name = "cuDNN"
    operation = GpuAttention
    device = "cuda"
    backend = attention_backends.CUDNN

    def takes(self, operation: GpuAttention) -> bool:
        is_another = operation.backend != self.backend and attention_backends.is_enabled(self.backend)
        return is_another and _suits_backends(operation)

    def bind(self, operation: GpuAttention) -> Callable[..., Tensor]:
        attention, reference = operation.attention, AtenGpuAttention(None).bind(operation)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: None) -> Tensor:
            if strides_if_plain(q, k, v, mask) is None:
                return reference(q, k, v, mask)
            result = attention_backends.unmasked(self.backend, q, k, v, attention.is_causal, attention.scale)
            return reference(q, k, v, mask) if result is None else laid_out(result, attention)

        return attend


@register
class EfficientAttention(CudnnAttention):
    """ATen's memory-efficient attention. It is slower than flash attention, and so is for heads that flash refuses."""

    name = "efficient"
    backend = attention_backends.EFFICIENT

    def takes(self, operation: GpuAttention) -> bool:
        return super().takes(operation) and operation.group == 1 and not FlashAttention(None).takes(operation)


def _suits_backends(operation: GpuAttention) -> bool:
    attention = operation.attention
    is_prompt = attention.mask_dtype is None and operation.queries >= FEW_QUERIES
    is_known = attention.dtype.itemsize == 2 and all(each <= 256 and each % STEP == 0 for each in operation.widths)
    return is_prompt and is_known and scale_of(operation) > 0


class _OurAttention(TritonKernel[GpuAttention]):
    """What our kernels share. Operands that they cannot read as they are go to ATen."""

    operation: ClassVar[type] = GpuAttention
    reference: ClassVar[type[Kernel[GpuAttention]]] = AtenGpuAttention
    most_head_bytes: ClassVar[int]  # beyond which it runs out of registers

    def takes(self, operation: GpuAttention) -> bool:
        widest = self.most_head_bytes // operation.attention.dtype.itemsize
        has_known_widths = all(each % STEP == 0 and 0 < each <= widest for each in operation.widths)
        return has_known_widths and 2**-32 < scale_of(operation) < 2**16

    def bind(self, operation: GpuAttention) -> Callable[..., Tensor]:
        ours, reference = self.bind_plain(operation), self.reference(None).bind(operation)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            strides = strides_if_plain(q, k, v, mask)
            return reference(q, k, v, mask) if strides is None else ours(q, k, v, mask, strides)

        return attend

    @abc.abstractmethod
    def bind_plain(self, operation: GpuAttention) -> Callable[..., Tensor]:
        """The function of the operands and of what `strides_if_plain` gives for them."""


@register
class FewQueries(_OurAttention):
    """For decoding: one launch and one allocation. Within a class of sizes, the grid does not depend on the keys."""

    name = "few queries"
    most_head_bytes = 512

    @classmethod
    def variants(cls, operation: GpuAttention) -> Sequence[Tiles]:
        head_bytes = operation.attention.dtype.itemsize << (max(operation.widths) - 1).bit_length()
        return [Tiles(16, min(128, _TILE_BYTES // head_bytes), 4, 3)]

    def takes(self, operation: GpuAttention) -> bool:
        return super().takes(operation) and operation.queries < FEW_QUERIES

    def bind(self, operation: GpuAttention) -> Callable[..., Tensor]:
        function, ours = super().bind(operation), self.bind_plain(operation)

        def through(allocate: Any, launch: Any, *operands: Any) -> Tensor | None:
            strides = strides_if_plain(*operands)
            return None if strides is None else ours(*operands, strides, allocate, launch)

        function.one_launch = OneLaunch(self.launchers[-1], through)  # type: ignore[attr-defined]
        return function

    def bind_plain(self, operation: GpuAttention) -> Callable[..., Tensor]:
        attention, rows, width = operation.attention, self.variant.rows, operation.widths[1]
        if attention.mask_dtype is None:
            types, absent = {}, dict.fromkeys(("mask", *strides_of("mask")))
        else:
            types, absent = {**strides_of("mask"), "mask": pointer(attention.mask_dtype, False)}, {}
        constants: dict[str, Any] = {"IS_CAUSAL": attention.is_causal, **absent}
        if attention.mask_dtype not in (None, torch.bool):
            constants["FALSE_BIAS"] = attention_backends.hiding_bias(operation.backend)
        launch = self.launcher(_build("few_queries", operation, self.variant, types, constants))
        allocate, scale = cuda_launch.wrapper_names()[cuda_launch.ALLOCATES], scale_of(operation)
        dtype, order, processors = attention.dtype, attention.order, self.library.properties.multi_processor_count

        def attend(
            q: Tensor, k: Tensor, v: Tensor, mask: Any, strides: Any, allocate: Any = allocate, launch: Any = launch
        ) -> Tensor:
            (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
            group, sizes = heads // kv_heads, (batch, heads, queries, width)
            blocks, of_out = batch * kv_heads * -(-queries * group // rows), tuple(dense_strides(sizes, order))
            splits = min(2 * processors // blocks, (1 << keys.bit_length() - 1) // _LEAST_SPLIT, MOST_SPLITS)
            if splits > 1:
                count = batch * heads * queries
                scratch = 16 * -(-blocks // 2) + 4 * count * splits * (SPLIT_HEADER + width)
                memory = allocate((count * width + scratch // dtype.itemsize,), (1,), dtype)
                out = reinterpret_tensor(memory, sizes, of_out, 0)
            else:
                out, splits = allocate(sizes, of_out, dtype), 1
            given = (q, k, v, out, kv_heads, group, queries, keys, scale, *of_out[:3], *strides)
            launch(blocks, splits, 1, *(given if mask is None else (*given, mask)))
            return out  # type: ignore[no-any-return]

        return attend


@register
class ManyQueries(_OurAttention):
    """For prompts: causal attention, or a boolean mask, which a first launch packs into bits and ranges."""

    name = "many queries"
    most_head_bytes = 256
    has_logsumexp = False  # whether the function returns that too, for a backward

    @classmethod
    def variants(cls, operation: GpuAttention) -> Sequence[Tiles]:
        is_narrow = max(operation.widths) <= 64
        if operation.capability == 90:  # its products read shared memory, which saves registers
            return [Tiles(64, 64, 4, 3 if is_narrow else 2), Tiles(128, 64, 8, 3, registers=128 if is_narrow else None)]
        return [Tiles(64, 64 if is_narrow else 32, 4, 3)]

    def takes(self, operation: GpuAttention) -> bool:
        attention = operation.attention
        is_known = attention.dtype.itemsize == 2 and (attention.is_causal or attention.mask_dtype is torch.bool)
        return super().takes(operation) and is_known and operation.queries >= FEW_QUERIES

    def bind_plain(self, operation: GpuAttention) -> Callable[..., Tensor]:
        attention, rows, scale = operation.attention, self.variant.rows, scale_of(operation)
        types = {"packed": pointer(torch.int32), **strides_of("packed"), "are_odd": pointer(torch.int32)}
        types, absent = ({}, dict.fromkeys(types)) if attention.is_causal else (types, {})
        if self.has_logsumexp:
            types["logsumexp"] = pointer(torch.float32)
        else:
            absent["logsumexp"] = None
        launch = self.launcher(_build("many_queries", operation, self.variant, types, absent))
        pack = None if attention.is_causal else self.bind_packing(operation)
        allocate, width = cuda_launch.wrapper_names()[cuda_launch.ALLOCATES], operation.widths[1]

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, strides: Sequence[int]) -> Any:
            (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
            group, sizes = heads // kv_heads, (batch, heads, queries, width)
            out = allocate(sizes, of_out := tuple(dense_strides(sizes, attention.order)), attention.dtype)
            packed = () if pack is None else pack(k, v, mask, strides, batch, kv_heads, keys)
            given = (q, k, v, out, kv_heads, group, queries, keys, scale, *of_out[:3], *strides[:9])
            kept = (allocate(sizes[:3], (heads * queries, queries, 1), torch.float32),) if self.has_logsumexp else ()
            launch(batch * kv_heads * -(-queries * group // rows), 1, 1, *given, *packed, *kept)
            return (out, *kept) if kept else out

        return attend

    def bind_packing(self, operation: GpuAttention) -> Callable[..., tuple[Any, ...]]:
        """The function that packs a mask, and gives the last arguments of `many_queries`."""
        types = {
            **dict.fromkeys(("k", "v"), pointer(operation.attention.dtype)),
            "are_odd": pointer(torch.int32),
            **dict.fromkeys(("scans", "heads", "keys"), "i32"),
            **strides_of("k", "v", multiple=STEP),
            **strides_of("mask"),
            "mask": pointer(torch.bool, False),
            "packed": pointer(torch.int32),
            **dict.fromkeys(("mask_heads", "queries", "words"), "i32"),
        }
        launch = self.launcher(Build("attention.pack_mask", types, constants_for(operation), warps=1, stages=1))
        allocate, tile = cuda_launch.wrapper_names()[cuda_launch.ALLOCATES], self.variant.keys

        def pack(k: Tensor, v: Tensor, mask: Tensor, strides: Sequence[int], batch: int, heads: int, keys: int) -> Any:
            (planes, mask_heads, rows, _), (by_batch, by_head, by_token) = mask.shape, strides[9:]
            planes, mask_heads, rows = planes if by_batch else 1, mask_heads if by_head else 1, rows if by_token else 1
            words, scans = -(-keys // tile) * tile // 32, batch * heads * SCANS
            row, count = ROW_HEADER + words, planes * mask_heads * rows
            packed, are_odd = allocate((count * row,), (1,), torch.int32), allocate((scans,), (1,), torch.int32)
            given = (k, v, are_odd, scans, heads, keys, *strides[3:], mask, packed, mask_heads, rows, words)
            launch(scans + count, 1, 1, *given)
            return packed, by_batch and mask_heads * rows * row, by_head and rows * row, by_token and row, are_odd

        return pack


def scale_of(operation: GpuAttention) -> float:
    scale = operation.attention.scale
    return 1 / math.sqrt(operation.widths[0]) if scale is None else float(scale)


def constants_for(operation: GpuAttention) -> dict[str, Any]:
    return {"FALSE_BIAS": operation.false_bias, "WIDTH": operation.widths[0], "V_WIDTH": operation.widths[1]}


def strides_of(*tensors: str, multiple: int = 1) -> dict[str, str]:
    """The types of the parameters that take these tensors' first three strides."""
    kind = "i64" if multiple == 1 else f"i64:{multiple}"
    return {f"{tensor}_{dim}": kind for tensor in tensors for dim in ("batch", "head", "token")}


def _build(function: str, operation: GpuAttention, tiles: Tiles, types: dict[str, str], own: dict[str, Any]) -> Build:
    """The build of an attention kernel, whose parameters for the mask have these `types`."""
    common = {
        **dict.fromkeys(("q", "k", "v", "out"), pointer(operation.attention.dtype)),
        **dict.fromkeys(("heads", "group", "queries", "keys"), "i32"),
        "scale": "fp32",
        **strides_of("out", "q", "k", "v", multiple=STEP),
    }
    constants = {**constants_for(operation), "ROWS": tiles.rows, "KEYS": tiles.keys, **own}
    return Build(f"attention.{function}", {**common, **types}, constants, tiles.warps, tiles.stages, tiles.registers)


def strides_if_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[int, ...] | None:
    """The first three strides of each operand, or None if our kernels cannot read them as they are.

    The mask's are 0 for a dim of size 1. Guards need not cover sizes that do not fit together, which ATen refuses
    only as it runs.
    """
    (batch, heads, queries, width), (k_batch, kv_heads, keys, k_width) = q.shape, k.shape
    v_batch, v_heads, values, _ = v.shape
    if heads % kv_heads or (k_batch, k_width, v_batch, v_heads, values) != (batch, width, batch, kv_heads, keys):
        return None
    (q0, q1, q2, q3), (k0, k1, k2, k3), (v0, v1, v2, v3) = q.stride(), k.stride(), v.stride()
    is_misaligned = (q.data_ptr() | k.data_ptr() | v.data_ptr()) % cuda_launch.ALIGNMENT
    if is_misaligned or (q0 | q1 | q2 | k0 | k1 | k2 | v0 | v1 | v2) % STEP or not q3 == k3 == v3 == 1:
        return None
    if mask is None:
        return q0, q1, q2, k0, k1, k2, v0, v1, v2
    (m_batch, m_heads, m_queries, m_keys), (m0, m1, m2, m3) = mask.shape, mask.stride()
    is_broadcast = m_batch in (1, batch) and m_heads in (1, heads) and m_queries in (1, queries)
    if not (is_broadcast and m_keys == keys and (keys == 1 or m3 == 1)):
        return None
    return q0, q1, q2, k0, k1, k2, v0, v1, v2, m0 * (m_batch > 1), m1 * (m_heads > 1), m2 * (m_queries > 1)


def readable(heads: Tensor) -> Tensor:
    """The tensor, or a copy if its heads are not dense and aligned, as every fused kernel needs them to be."""
    *outer, inner = heads.stride()
    is_aligned = math.gcd(math.gcd(*outer) * heads.itemsize, heads.data_ptr()) % cuda_launch.ALIGNMENT == 0
    return heads if inner == 1 and is_aligned else heads.clone(memory_format=torch.contiguous_format)
