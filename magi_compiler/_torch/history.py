"""Reading autograd's graph: the nodes behind a tensor, and what they have saved for backward."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from magi_compiler._torch.names import name_in, word_in

Edge = tuple[Any, int]  # an autograd node, and the index of one of its forward's results

_SAVED = name_in("torch._C._functions:MulBackward0", "_saved_self").removesuffix("self")
_AOT_STEP = word_in("torch._functorch._aot_autograd.runtime_wrappers", "CompiledFunction") + "Backward"


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The ordinary tensor inside the wrappers of `torch.func`'s transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def edges_of(tensors: Iterable[torch.Tensor]) -> list[Edge]:
    """The autograd edges that receive these tensors' gradients. Leaves are skipped."""
    return [(each.grad_fn, each.output_nr) for each in map(unwrapped, tensors) if each.grad_fn is not None]


def edges_behind(starts: Iterable[Edge], ends: Collection[Edge], seen: set[Edge]) -> Iterator[Edge]:
    """The edges that a backward from `starts` takes, up to and including `ends`. They are added to `seen`."""
    pending = list(starts)
    while pending:
        if (edge := pending.pop())[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            if edge not in ends:
                pending += edge[0].next_functions


def aot_edge_behind(value: Any, ends: Collection[Edge]) -> Edge | None:
    """The edge of the AOTAutograd node that produced the value, directly or by views and copies after `ends`."""
    edges = edges_behind(edges_of([value] if isinstance(value, torch.Tensor) else []), ends, set())
    return next((edge for edge in edges if edge not in ends and type(edge[0]).__name__ == _AOT_STEP), None)


def saved_between(results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that autograd has saved for backward on the way from the operands to the results."""
    ends, found = set(edges_of(operands)), list[Any]()
    for step in dict.fromkeys(edge[0] for edge in edges_behind(edges_of(results), ends, set()) if edge not in ends):
        kind: type = type(step)
        for name in _saved_attributes(kind):
            with suppress(RuntimeError):  # it has since been written to
                value = getattr(step, name)
                found += value if isinstance(value, tuple | list) else [value]
    return [value for value in found if isinstance(value, torch.Tensor)]


@functools.lru_cache(maxsize=256)
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_SAVED) or name == "saved_tensors"]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one to be a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
