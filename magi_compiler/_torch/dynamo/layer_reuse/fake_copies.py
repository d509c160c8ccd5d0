"""Fake tensors for the nodes that are copied from an earlier layer's trace, the *template*.

They are like the template's in all but memory, which they share with each other in the same pattern.
"""

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from magi_compiler._torch import fx, shapes
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable
from magi_compiler._torch.memory import INTENDED, Intended, id_of, storage_id, storage_of

_NUMBERS = (torch.SymInt, torch.SymBool, torch.SymFloat)
_PLAIN = (int, float, bool, type(None), torch.dtype, torch.device)


class Snapshot(NamedTuple):
    """A fake tensor at one moment. Later ops may change the tensor itself."""

    fake: Any
    meta: torch.Tensor  # with its layout
    extents: tuple[Any, ...]  # sizes, strides and offset
    traits: tuple[Any, ...]
    requires_grad: bool
    is_leaf: bool
    version: int
    storage: int | None
    base: "Snapshot | None"


def snapshot(fake: Any) -> Snapshot:
    if not shapes.is_plain_tensor(fake) or fake.constant is not None or fake.is_inference():
        raise Unrepeatable("it has a tensor that is not a plain one")
    extents = (*fake.shape, *fake.stride(), fake.storage_offset())
    if shapes.depends_on_data(extents):
        raise Unrepeatable("a size depends on data")
    base = None if fake._base is None else snapshot(fake._base)
    traits = (
        fake.dtype,
        fake.fake_device,
        fake.is_conj(),
        fake.is_neg(),
        fake.retains_grad,
        len(extents),
        base is None,
    )
    with in_kernel_invocation_manager(fake.fake_mode):
        meta = fake.data
    return Snapshot(
        fake, meta, extents, traits, fake.requires_grad, fake.is_leaf, fake._version, storage_id(fake), base
    )


def snapshot_of(variable: Any, output: Any) -> Snapshot:
    if output.side_effects.has_pending_mutation(variable):
        raise Unrepeatable("a tensor has been given an attribute")
    return snapshot(variable.proxy.node.meta[fx.EXAMPLE_VALUE])


def snapshots_in(example: Any) -> list[Snapshot]:
    """Snapshots of the tensors in a node's example value. Raises unless `FakeCopies.of` can copy all of it."""
    if isinstance(example, torch.Tensor):
        return [snapshot(example)]
    if isinstance(example, tuple | list):
        return [each for item in example for each in snapshots_in(item)]
    if not isinstance(example, _NUMBERS + _PLAIN) or shapes.depends_on_data(example):
        raise Unrepeatable(f"a node gives a {type(example).__name__} that cannot be copied")
    return []


def are_alike(one: Snapshot, other: Snapshot, may_assume: bool = False) -> bool:
    return (one.traits, one.requires_grad, one.is_leaf) == (other.traits, other.requires_grad, other.is_leaf) and all(
        are_same_size(*pair, may_assume) for pair in zip(one.extents, other.extents, strict=True)
    )


def are_same_size(one: Any, other: Any, may_assume: bool = False) -> bool:
    """Whether two sizes are the same. With `may_assume`, dynamic ones that are equal now are guarded to stay so."""
    if type(one) is int and type(other) is int:
        return one == other
    if _expression(one) == _expression(other):
        return True
    is_dynamic = all(type(each) is torch.SymInt and type(shapes.expression(each)) is not int for each in (one, other))
    return may_assume and is_dynamic and shapes.guess(one) == shapes.guess(other) and bool(one == other)


def _expression(number: Any) -> Any:
    return shapes.expression(number) if type(number) in (int, torch.SymInt) else (type(number), number.node.expr)


class FakeCopies:
    """A one-to-one map from the template's fake tensors and storages to their counterparts in one replay."""

    def __init__(self, snapshots: dict[int, Snapshot]) -> None:
        """Start an empty map. `snapshots` describes the template's fake tensors, by id."""
        self._snapshots = snapshots
        self._fakes: dict[int, Any] = {}
        self.storages: dict[int | None, Any] = {}
        self._taken: set[int | None] = set()  # the ids of the counterparts

    def pair(self, old: Snapshot, new: Snapshot, may_assume: bool = False) -> None:
        """Take a tensor that exists already as the counterpart of `old`."""
        if id(old.fake) in self._fakes or id(new.fake) in self._taken:
            if self._fakes.get(id(old.fake)) is not new.fake:
                raise Unrepeatable("other tensors are the same")
            return
        if not are_alike(old, new, may_assume):
            raise Unrepeatable("a tensor has another layout")
        if old.storage in self.storages or new.storage in self._taken:
            if old.storage not in self.storages or self.storage_id(old.storage) != new.storage:
                raise Unrepeatable("other tensors share memory")
        self._fakes[id(old.fake)], self.storages[old.storage] = new.fake, storage_of(new.fake)
        self._taken |= {id(new.fake), new.storage}
        if old.base is not None and new.base is not None:
            self.pair(old.base, new.base, may_assume)

    def storage_id(self, old: int | None) -> int:
        if old not in self.storages:
            self.storages[old] = torch.UntypedStorage(0, device="meta")
            self._taken.add(id_of(self.storages[old]))
        return id_of(self.storages[old])

    def of(self, example: Any, whole: set[int]) -> Any:
        """The copy of a node's example value. `whole` has the ids of the fakes whose storage must be set at once."""
        if isinstance(example, torch.Tensor):
            return self._tensor(self._snapshots[id(example)], whole)
        if isinstance(example, tuple | list) and not isinstance(example, torch.Size):
            items = [self.of(each, whole) for each in example]
            return type(example)(*items) if hasattr(example, "_make") else type(example)(items)
        return example

    def _tensor(self, old: Snapshot, whole: set[int]) -> Any:
        if id(old.fake) not in self._fakes:
            is_whole = id(old.fake) in whole
            new = self._view(old, old.base, whole) if is_whole and old.base else self._alone(old, is_whole)
            self._fakes[id(old.fake)] = new
            self._taken.add(id(new))
        return self._fakes[id(old.fake)]

    def _alone(self, old: Snapshot, is_whole: bool) -> Any:
        """Copy a fake tensor. Unless `is_whole`, its storage is only noted: setting it takes a millisecond."""
        mode = old.fake.fake_mode
        with in_kernel_invocation_manager(mode):
            new: Any = FakeTensor(mode, old.meta.data, old.fake.fake_device)
        self.storage_id(old.storage)
        vars(new)[INTENDED] = Intended(self.storages[old.storage], is_view=old.base is not None)
        if is_whole:
            take_storage(new)
        if old.version:
            torch.autograd.graph.increment_version(new)
        if old.requires_grad and not old.is_leaf:
            with torch.enable_grad():
                return _Computed.apply(torch.empty(0, requires_grad=True), [new])
        return new.requires_grad_() if old.requires_grad else new

    def _view(self, old: Snapshot, base: Snapshot, whole: set[int]) -> Any:
        with old.fake.fake_mode, torch.set_grad_enabled(not old.is_leaf):
            new = self._tensor(base, whole).as_strided(old.meta.shape, old.meta.stride(), old.meta.storage_offset())
        if not are_alike(old, snapshot(new)):
            raise Unrepeatable("it gives a view that cannot be made again")
        return new


def take_storage(fake: Any) -> None:
    """Move a fake to the storage that it stands for, so that views made of it have that storage too."""
    if (intended := vars(fake).get(INTENDED)) is not None and id_of(intended.storage) != id_of(fake.untyped_storage()):
        with in_kernel_invocation_manager(fake.fake_mode):
            moved = fake.data.set_(intended.storage, fake.storage_offset(), fake.shape, fake.stride())
            fake.data = FakeTensor(fake.fake_mode, moved, fake.fake_device)


class _Computed(torch.autograd.Function):
    """An autograd function that gives a copied fake tensor a `grad_fn`, as the op that computed it would have."""

    @staticmethod
    def forward(ctx: Any, origin: torch.Tensor, holder: list[torch.Tensor]) -> torch.Tensor:
        return holder.pop()
