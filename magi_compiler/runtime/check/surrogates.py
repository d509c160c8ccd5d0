"""Surrogates for the ops that must not run when a piece is compared with eager: users' ops, collectives, random ops.

Such an op runs once, in the real call. In a trial run it is replaced by a pure function of its operands, the same for
the compiled piece as for the op-by-op baseline. So an error on the way into the op still reaches the outputs, and it
makes no difference in which order, or how often, either form calls it.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from magi_compiler._torch import dispatch_modes, fx, library
from magi_compiler._torch.memory import storage_id
from magi_compiler._torch.pytree import tree_map, tree_map_only
from magi_compiler.comparison.judge import wide_dtype
from magi_compiler.containers import tensors_in

aten = torch.ops.aten

_ALLOCATIONS = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided),
}


class Uncheckable(Exception):
    """Raised when a check cannot go on without a side effect on the real call. The message follows "because"."""


class Surrogates(dispatch_modes.ThreadMode):
    """A dispatch mode that replaces users' ops, collectives and random ops, so that a check has no side effects.

    `fill` is written to memory that would be uninitialised. With `is_wide`, all arithmetic is in float64. `blank`
    lists, as (op, parameter name), the out parameters that receive uninitialised memory. An op's replacement reads all
    its operands but those.
    """

    def __init__(self, fill: int | None = None, is_wide: bool = False, blank: Collection[tuple[Any, str]] = ()) -> None:
        super().__init__()
        self._fill, self._is_wide, self._blank = fill, is_wide, blank
        self._allocated: set[int | None] = set()  # the storages that began uninitialised
        self.found_blank: set[tuple[Any, str]] = set()  # the `blank` for later trials
        self.replaced: set[str] = set()  # the users' ops that it has stood in for
        self.generator_states: list[Tensor] = []  # the state in which each random op left its generator
        self.used_gpu_generator = False

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if library.schema_of(op) is None:  # a higher-order op, which runs its graphs and ops with this mode off
            return op(*(self._with_mode(each) if _is_code(each) else each for each in args), **kwargs)
        if fx.prints(op):
            return None
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if (is_random or _has_effects(op)) and dispatch_modes.is_composite(op):
            return self._with_mode(dispatch_modes.run_composite)(op, args, kwargs)
        if _has_effects(op):
            result = self._surrogate(op, args, kwargs)
        elif is_random or "dropout_p" in _parameters(op):
            result = self._run_random(op, _by_name(op, args, kwargs))
        else:
            result = self._compute(op, args, kwargs)
        return tree_map_only(Tensor, _wide, result) if self._is_wide else result

    def _with_mode(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return call

    def _compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_wide:
            if op is aten.view.dtype:
                raise Uncheckable("it reads the bits of a float")
            args, kwargs = tree_map_only(torch.dtype, wide_dtype, (args, kwargs))
        result = op(*args, **kwargs)
        if self._fill is not None and op.overloadpacket in _ALLOCATIONS:
            self._allocated.add(storage_id(result.fill_(self._fill)))
        return result

    def _run_random(self, op: Any, given: dict[str, Any]) -> Any:
        """Run a random op on a new generator with a fixed seed, so that it gives the same numbers in every run."""
        if "dropout_p" in _parameters(op):  # fused attention, forward or backward, which takes no generator
            return op(**{**given, "dropout_p": 0.0})
        if op is aten.native_dropout.default:
            return self._dropout(**given)
        if (seeded := _with_generator(op)) is None:
            raise Uncheckable(f"{library.qualified_name(op)} draws random numbers and takes no generator")
        operands = (each.device for each in given.values() if isinstance(each, Tensor))
        generator = torch.Generator(given.get("device") or next(operands, "cpu")).manual_seed(0)
        result = seeded(**{**given, "generator": generator})
        self.generator_states.append(generator.get_state())
        self.used_gpu_generator |= generator.device.type != "cpu"
        return result

    def _dropout(self, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        """Compute `native_dropout` from the ops that eager's dropout uses on the CPU."""
        if train is False:
            return input.clone(), torch.ones_like(input, dtype=torch.bool)
        mask = self._run_random(aten.bernoulli_.float, {"self": torch.empty_like(input), "p": 1 - p})
        return input * mask * (0.0 if p == 1 else 1 / (1 - p)), mask.bool()

    def _surrogate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = library.qualified_name(op)
        if not fx.is_collective(name):  # a compiler may use the in-place form of a collective
            self.replaced.add(name)
        given = _by_name(op, args, kwargs)
        outs = {each.name for each in library.schema_of(op).arguments if each.alias_info and each.alias_info.is_write}
        written = tensors_in([value for key, value in given.items() if key in outs])
        for key in outs:
            if any(storage_id(each) in self._allocated for each in tensors_in(given.get(key))):
                self.found_blank.add((op, key))
        read = tensors_in([value for key, value in given.items() if (op, key) not in self._blank])
        on_meta = tree_map(_on_meta, (args, kwargs))
        try:
            shapes = dispatch_modes.run_meta_kernel(op, *on_meta)
        except Exception:  # the user's fake function may raise anything
            raise Uncheckable(f"the shapes that {name} returns are not known without running it") from None
        operands = dict(zip(map(id, tensors_in(on_meta)), tensors_in((args, kwargs)), strict=True))
        device = torch.device(given.get("device") or next((each.device for each in (*read, *written)), "cpu"))

        def result_for(shape: Tensor) -> Tensor:
            if id(shape) in operands:
                return operands[id(shape)]
            home = device if shape.is_meta else shape.device
            return _filled(torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype, device=home), read)

        results = tree_map_only(Tensor, result_for, shapes)
        for tensor in written:
            _filled(tensor, read)
        return results


def _is_code(value: Any) -> bool:
    return isinstance(value, GraphModule) or library.is_op(value)


@functools.cache
def _has_effects(op: Any) -> bool:
    return fx.communicates(op) or library.is_users_op(op)


@functools.cache
def _parameters(op: Any) -> list[str]:
    return [each.name for each in library.schema_of(op).arguments]


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(op), args, strict=False), **kwargs)


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload of a random op that also takes a generator, or None."""

    def typed(overload: Any) -> dict[str, str]:
        return {each.name: str(each.type) for each in library.schema_of(overload).arguments if each.name != "generator"}

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in overloads if "generator" in _parameters(each) and typed(each) == typed(op)), None)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def _filled(result: Tensor, sources: list[Tensor]) -> Tensor:
    """Fill `result` with moderate values that depend on every element of the sources. Integers get 0, a valid index."""
    if not (result.is_floating_point() or result.is_complex()) or not result.numel():
        return result.zero_()
    precision = torch.float64 if result.dtype is torch.float64 else torch.float32
    total = torch.zeros(result.numel(), dtype=precision, device=result.device)
    for position, source in enumerate(sources, 1):
        if source.numel():
            total += _resized(source, total) / position  # the weight tells one operand from another
    return result.copy_(total.view(result.shape))


def _resized(source: Tensor, like: Tensor) -> Tensor:
    """The source's values, compressed to a small range, and then repeated or summed to the length of `like`."""
    numbers = torch.view_as_real(source.resolve_conj()) if source.is_complex() else source
    numbers, length = numbers.flatten(), like.numel()
    rows = -(-numbers.numel() // length)
    total = torch.zeros_like(like)
    for chunk in numbers.split(max(2**20 // length, 1) * length):
        values = chunk.to(like).nan_to_num(0, 0, 0).asinh()
        count = -(-values.numel() // length) * length
        total += values.repeat(-(-count // values.numel()))[:count].view(-1, length).sum(0)
    return total / math.sqrt(rows)
