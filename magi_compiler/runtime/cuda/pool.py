"""The memory pool that a device's CUDA graphs share, and the borrowed outputs: tensors that point into it."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magi_compiler._torch import memory


class Layout(NamedTuple):
    """A tensor's metadata, without its storage."""

    dtype: torch.dtype
    extents: tuple[Any, ...]  # offset, sizes and strides
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: Tensor, offset: int | None = None) -> "Layout":
        extents = (tensor.storage_offset() if offset is None else offset, tensor.shape, tensor.stride())
        return cls(tensor.dtype, extents, tensor.is_conj(), tensor.is_neg())

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.extents)
        return memory.with_flags(tensor, self.is_conj, self.is_neg) if self.is_conj or self.is_neg else tensor


class Outputs:
    """The addresses and layouts of a CUDA graph's outputs. It does not own their memory, so captures can reuse it."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        self._values = [None if isinstance(each, Tensor) else each for each in outputs]
        self._tensors: dict[int, tuple[int, Layout, list[int]]] = {}  # with its block and its positions
        self.blocks: dict[int, tuple[torch.device, int]] = {}  # by address
        for position, each in enumerate(outputs):
            if isinstance(each, Tensor):
                address = (storage := each.untyped_storage()).data_ptr()
                self.blocks[address] = (each.device, storage.nbytes())
                self._tensors.setdefault(id(each), (address, Layout.of(each), []))[2].append(position)

    def over(self, storages: dict[int, torch.UntypedStorage]) -> list[Any]:
        """Rebuild the outputs on the given storages, aliasing each other as the originals did."""
        values = self._values.copy()
        for address, layout, positions in self._tensors.values():
            tensor = layout.over(storages[address])
            for position in positions:
                values[position] = tensor
        return values


class _BorrowedOutput(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"
    owner: Any  # the owning tensor, held during the capturing call so that the next capture avoids this memory


@dataclass(eq=False)
class CapturePool:
    """One of torch's graph pools, and a stream on which nothing runs but the captures into that pool.

    A captured product holds the address of cuBLAS's workspace for its stream. Torch frees that workspace when any
    graph of the stream goes (pytorch#193402), and whenever `reduce-overhead` captures. On this stream it was allocated
    during a capture, so it lies in the pool, where freed memory stays reserved for as long as any of the graphs lives.
    """

    stream: Any
    handle: Any
    first_graph: Any = None  # held, because torch drops a pool with its last graph


@dataclass(eq=False)
class Pool:
    """The memory that a device's CUDA graphs share.

    A graph's replay may overwrite any of it, except the outputs that were still in use when that graph was captured.
    """

    lock: threading.RLock = field(default_factory=threading.RLock)
    is_in_use: bool = False  # by a call of the thread that holds the lock
    buffers: dict[Any, Tensor] = field(default_factory=dict)  # through which inputs reach a replay
    last_use: Any = None  # an event
    arena: CapturePool | None = None  # where the next capture goes
    _borrowed: dict[int, _BorrowedOutput] = field(default_factory=dict)  # by address

    def borrow(self, outputs: Outputs, owner: Any = None) -> list[Any]:
        storages = {at: memory.borrowed(at, *block, memory_owner=self) for at, block in outputs.blocks.items()}
        owners = {each.untyped_storage().data_ptr(): each for each in owner or () if isinstance(each, Tensor)}
        self._borrowed.update(
            {at: _BorrowedOutput(weakref.ref(each), owners.get(at)) for at, each in storages.items() if at}
        )
        return outputs.over(storages)

    def outputs_in_use(self) -> set[int]:
        """The addresses of the outputs that some tensor still refers to."""
        self._borrowed = {at: output for at, output in self._borrowed.items() if output.storage() is not None}
        return set(self._borrowed)

    def with_owned_copies(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Return the values with each borrowed output replaced by a copy that owns its memory."""
        borrowed = [each for each in values if memory.address_of(each) in self._borrowed]
        if not borrowed:
            return tuple(values)
        storages = {at: each.untyped_storage() for each in borrowed if (at := memory.address_of(each))}
        copies = Outputs(borrowed).over({at: storage.clone() for at, storage in storages.items()})
        by_id = dict(zip(map(id, borrowed), copies, strict=True))
        return tuple(by_id.get(id(each), each) for each in values)
