"""Telling Dynamo which dims and ints of one call are dynamic."""

import pickle
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch._dynamo import pgo
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from magi_compiler._torch import loose_symbols
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

_MARKS = ("_dynamo_static_indices", "_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")


class SeenSizes:
    """The sizes and ints of a target's earlier traces. What differs from them in the next trace becomes dynamic."""

    def __init__(self, histories: Iterable[bytes]) -> None:
        self._by_source: dict[str, Any] = defaultdict(pgo.FrameStateSizeEntry)
        for history in histories:
            with suppress(Exception):  # a history is only a hint, and unpickling a bad one may raise anything
                for name, sizes in pickle.loads(history).items():
                    self._by_source[name] |= sizes

    @contextmanager
    def installed_for(self, code: types.CodeType) -> Iterator[None]:
        """Make this history Dynamo's `automatic_dynamic` state for the code during the block. The trace adds to it."""
        code_id = pgo.CodeId.make(code)
        pgo.get_code_state()[code_id].automatic_dynamic = self._by_source  # type: ignore[assignment]
        try:
            yield
        finally:
            pgo.get_code_state().pop(code_id, None)

    def has_changed(self, name: str, number: int) -> bool:
        """Add a named number to the history, and return whether an earlier trace gave that name another value."""
        self._by_source[name] |= pgo.FrameStateSizeEntry.make_scalar(number)
        return self._by_source[name].scalar is pgo.auto_dynamic

    def vary_strides(self, name: str, tensor: torch.Tensor) -> None:
        """Make a sliced argument's strides dynamic from the first trace, where they depend on its base's sizes."""
        extent = 1
        varying: set[int] = set()
        for dim in sorted(range(tensor.dim()), key=tensor.stride):
            if varying or tensor.stride(dim) > extent:
                varying.add(dim)
            extent = max(extent, tensor.stride(dim) * tensor.shape[dim])
        if varying:
            strides: Any = tuple(pgo.auto_dynamic if dim in varying else pgo.auto_unset for dim in range(tensor.dim()))
            self._by_source[f"L[{name!r}]"] |= pgo.FrameStateSizeEntry(stride=strides)

    def history(self) -> bytes:
        return pickle.dumps(dict(self._by_source))


@contextmanager
def marked(dims: Iterable[tuple[torch.Tensor, int, bool]]) -> Iterator[None]:
    """Mark dims as dynamic or static, on the caller's own tensors: an alias would break `a is b` and containers."""
    with ExitStack() as stack:
        for tensor, dim, is_dynamic in dims:
            before = {name: vars(tensor)[name] for name in _MARKS if name in vars(tensor)}
            stack.callback(_restore_marks, tensor, before)
            vars(tensor).update({name: set(value) for name, value in before.items() if isinstance(value, set)})
            (torch._dynamo.maybe_mark_dynamic if is_dynamic else torch._dynamo.mark_static)(tensor, dim)
        yield


@repair(SPEED, "test_size_one_shares_a_program_only_where_it_acts_like_any_size")
def loosened(dims: Iterable[tuple[torch.Tensor, int]], any_layout: Iterable[torch.Tensor] = ()) -> Patches:
    """Let the dynamic ones among `dims` be of size 1, and make all strides but the last of `any_layout` dynamic."""
    from_one = {(id(tensor), dim) for tensor, dim in dims}
    strided = {id(tensor): tensor for tensor in any_layout}
    # With free strides, a view needs nothing of its base. Dynamic sizes there would only add guards that it has one.
    bases = {id(tensor._base) for tensor in strided.values()}
    kinds: dict[str, loose_symbols.Kind] = {}  # by the name of the symbol's source

    def choose_dims(choose: Any, tensor: Any, frame: Any, source: Any, is_static: bool, **kwargs: Any) -> Any:
        is_base = id(tensor) in bases and source.name.endswith("._base") and vars(tensor).keys().isdisjoint(_MARKS)
        context: Any = choose(tensor, frame, source, is_static or is_base, **kwargs)
        sizes = [dim for dim in range(tensor.dim()) if (id(tensor), dim) in from_one]
        kinds.update({f"{source.name}.size()[{dim}]": "size from 1" for dim in sizes})
        for dim in range(tensor.dim()):
            if id(tensor) in strided and dim < tensor.dim() - 1:
                context.dynamic_strides[dim] = DimDynamic.DYNAMIC
                kinds[f"{source.name}.stride()[{dim}]"] = "any stride"
            elif sizes and tensor.is_contiguous():  # Dynamo mistakes the strides beside a size of 1 for a new layout
                context.dynamic_strides[dim], context.constraint_strides[dim] = DimDynamic.INFER_STRIDE, None
        return context

    def create_symbol(create: Any, shape_env: ShapeEnv, val: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if source.name not in kinds or val == 0:
            return create(shape_env, val, source, *args, **kwargs)
        is_new = source.name not in shape_env.source_to_var
        symbol = create(shape_env, val, source, *args, **{**kwargs, "do_not_specialize_zero_one": True})
        if is_new and symbol.is_Symbol:
            loose_symbols.loosen(shape_env, symbol, kinds[source.name])
        return symbol

    if from_one or strided:
        yield Wrap(builder, "_automatic_dynamic", choose_dims)
        yield Wrap(ShapeEnv, "create_symbol", create_symbol)


def dynamic_ints(attributes: Iterable[str], patterns: Iterable[str]) -> AbstractContextManager[None]:
    """Make ints dynamic from the first trace: these attributes (not a module's), and sources that match a pattern."""
    patterns = [*(rf"L\['(?!self')(?!.*_modules).*\.{name}$" for name in sorted(attributes)), *patterns]
    settings: Any = torch.compiler.config
    return settings.patch(dynamic_sources=",".join(filter(None, [settings.dynamic_sources, *patterns])))  # type: ignore[no-any-return]


def _restore_marks(tensor: torch.Tensor, before: dict[str, Any]) -> None:
    for name in _MARKS:
        vars(tensor).pop(name, None)
    vars(tensor).update(before)
