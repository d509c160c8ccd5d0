"""The settings `contiguous_inputs` and `clone_outputs`, which copy a call's arguments and its results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from magi_compiler import containers
from magi_compiler._torch import generated
from magi_compiler.containers import Mapped


def cloned(result: Any) -> Any:
    return Mapped(torch.clone)(result)


@contextmanager
def contiguous(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yield the arguments with contiguous tensors, and afterwards copy any in-place writes back to the originals."""
    mapped = Mapped(_contiguous)
    arguments = mapped((args, kwargs))
    pairs = [(old, new) for old, new in mapped.results.values() if new is not old]
    before = [_state(new) for _, new in pairs]
    try:
        yield arguments
    finally:
        originals = {id(new): old for old, new in pairs}
        for (old, new), state in zip(pairs, before, strict=True):
            if _state(new) == state:
                continue
            if isinstance(old, Tensor):
                old.copy_(new)
            else:
                containers.write(old, {key: originals.get(id(x), x) for key, x in containers.children(new).items()})


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return tensor
    tracks_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracks_grad):  # so that it has a version counter
        return tensor.contiguous()


def _state(value: Any) -> Any:
    if isinstance(value, Tensor):
        return generated.versions([value])
    # `Mapped` keeps the first children alive, so no later one can have the same id.
    return [(key, id(child)) for key, child in containers.children(value).items()]
