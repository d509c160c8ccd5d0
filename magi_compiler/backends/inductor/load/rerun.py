"""Running a compiled subgraph's backward op by op for `create_graph=True`, since compiled code has no derivative.

The piece's graph is run again under autograd, from the inputs and the state that its forward had. Each forward
records those in a `Rerun`, which refers weakly to large inputs that nothing else would keep alive.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magi_compiler._torch import dispatch_modes, generated
from magi_compiler._torch.state import generator_states
from magi_compiler.backends.inductor.lowered import RerunRecipe
from magi_compiler.runtime.functions import PieceFunction

_SMALL_BYTES = 2**20  # holding or copying a tensor of this size for each piece costs little
_GONE = object()  # stands for an input that has been freed, or overwritten and too large to copy
_ATTENTION_KERNELS = {
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
}


class CannotRerun(Exception):
    """Raised when a piece cannot be run again op by op. The message is the reason, as a clause."""


def autocast_now() -> dict[str, str]:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: str(torch.get_autocast_dtype(device)).removeprefix("torch.") for device in enabled}


def attention_now() -> list[str]:
    return [name for name, is_enabled in _ATTENTION_KERNELS.items() if is_enabled()]


class _SavedAt(NamedTuple):
    """Stands for an input that is among the tensors saved for backward."""

    place: int


class Rerun:
    """The inputs and random state of one forward call, kept so that a double backward can repeat it op by op."""

    def __init__(self, recipe: RerunRecipe, inputs: Sequence[Any], tensor_inputs: list[int]) -> None:
        self._recipe, self._inputs = recipe, list(inputs)
        self._watched = [at for at in tensor_inputs if at not in recipe.written] if recipe.written else tensor_inputs
        self._versions = generated.versions([inputs[position] for position in self._watched])
        self._generators = _generator_states(inputs) if recipe.random_ops else {}
        for position in recipe.overwritten:
            self._inputs[position] = inputs[position].clone() if inputs[position].nbytes <= _SMALL_BYTES else _GONE

    def loosen(self, saved: Sequence[Tensor]) -> None:
        """Refer weakly to the inputs that must not be kept alive. `saved` has the tensors saved for backward."""
        is_managed = self._recipe.has_budget or dispatch_modes.has_saved_tensor_hooks()
        for position in self._watched if is_managed else self._recipe.exposed:
            tensor = self._inputs[position]
            if position in self._watched and (is_managed or tensor.nbytes > _SMALL_BYTES):
                place = next((place for place, each in enumerate(saved) if each is tensor), None)
                self._inputs[position] = weakref.ref(tensor) if place is None else _SavedAt(place)

    def gradients(
        self, script: Callable[[], PieceFunction], saved: Sequence[Tensor], given: Sequence[Any]
    ) -> list[Any]:
        """The gradient of each input, from `given`, which has one or None for each output."""
        inputs = self._inputs_again(saved)
        # An alias gets only the gradient from this piece, even if another input was computed from the same tensor.
        sources = {at: each.view_as(each) for at, each in enumerate(inputs) if getattr(each, "requires_grad", False)}
        with self._as_in_forward():
            outputs = script()([sources.get(position, each) for position, each in enumerate(inputs)])
        used = [at for at, output in enumerate(outputs) if given[at] is not None and output.requires_grad]
        if not used:
            return [None] * len(inputs)
        roots, cotangents = [outputs[at] for at in used], [given[at] for at in used]
        found = torch.autograd.grad(roots, list(sources.values()), cotangents, create_graph=True, allow_unused=True)
        return list(map(dict(zip(sources, found, strict=True)).get, range(len(inputs))))

    def _inputs_again(self, saved: Sequence[Tensor]) -> list[Any]:
        if self._recipe.obstacle:
            raise CannotRerun(self._recipe.obstacle)
        if self._generators is None:
            raise CannotRerun("it drew random numbers while a CUDA graph was being captured")
        inputs = list(self._inputs)
        for position, each in enumerate(inputs):
            if isinstance(each, _SavedAt):
                inputs[position] = saved[each.place]
            elif isinstance(each, weakref.ref):
                inputs[position] = _GONE if (tensor := each()) is None else tensor
        if any(each is _GONE for each in inputs):
            raise CannotRerun("one of its inputs has not been kept")
        versions = generated.versions([inputs[position] for position in self._watched])
        for position, old, new in zip(self._watched, self._versions, versions, strict=True):
            if old != new and not isinstance(self._inputs[position], _SavedAt):  # autograd checks those
                raise CannotRerun("one of its inputs has been written to since its forward")
        return [each.clone() if position in self._recipe.written else each for position, each in enumerate(inputs)]

    @contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        recipe, generators = self._recipe, self._generators or {}
        with ExitStack() as stack:
            for device in {*recipe.autocast, *autocast_now()}:
                dtype = getattr(torch, recipe.autocast[device]) if device in recipe.autocast else None
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
            if recipe.attention != attention_now():
                from torch.nn.attention import SDPBackend, sdpa_kernel

                stack.enter_context(sdpa_kernel([getattr(SDPBackend, name) for name in recipe.attention]))
            for generator, state in generators.items():
                stack.callback(functools.partial(generator.set_state, generator.get_state()))
                generator.set_state(state)
            yield


def _generator_states(inputs: Sequence[Any]) -> dict[torch.Generator, Tensor] | None:
    """The random states of the CPU and the inputs' GPUs. None during CUDA graph capture, when they cannot be read."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None
    return generator_states(lambda index: any(isinstance(x, Tensor) and x.get_device() == index for x in inputs))
