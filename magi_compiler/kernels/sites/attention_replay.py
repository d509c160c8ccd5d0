"""Running an op that is only attention between views as one call of our kernel, without the op's function.

The function's bytecode must name nothing but torch's views and attention, so it can neither see nor change any state.
One watched call then shows what it does to all arguments of the same geometry.
"""

import dis
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from magi_compiler._torch import state
from magi_compiler._torch.generated import empty_strided_cpu
from magi_compiler.kernels.native import NativeFunction, View
from magi_compiler.kernels.sites.attention import OPERANDS, has_plain_options, named

_VIEWS = frozenset("chunk contiguous flatten movedim permute reshape squeeze transpose unbind unsqueeze view".split())
_ATTRIBUTES = _VIEWS | {"shape", "size", "dim", "nn", "functional", "scaled_dot_product_attention"}
_MODULES = (torch, torch.functional, torch.nn, torch.nn.functional)
_TENSORS_OWN = vars(Tensor)  # its views are inherited, so any that is here has been patched in
_CONSTANTS = (int, float, bool, str, type(None))
_MOST_GEOMETRIES = 256

Binding = tuple[Mapping[str, Any], str, Any]  # a scope, a name, and what that stood for
FindKernel = Callable[[dict[str, Any]], NativeFunction | None]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _bindings(function: Any) -> list[Binding] | None:
    """All that the function can reach apart from its arguments. None if that is more than views and attention."""
    if type(function) is not types.FunctionType or function.__closure__:
        return None
    found: dict[tuple[int, str], Binding] = {}
    for each in _instructions(function.__code__):
        if each.opcode not in dis.hasname:
            continue
        name, scopes = each.argval, [function.__globals__]
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and name in _ATTRIBUTES:
            scopes = [*map(vars, _MODULES), _TENSORS_OWN]  # type: ignore[list-item]
        elif each.opname != "LOAD_GLOBAL" or function.__globals__.get(name) is None:
            return None
        found.update({(id(scope), name): (scope, name, scope.get(name)) for scope in scopes})
    return list(found.values()) if all(_is_torchs(name, value) for _, name, value in found.values()) else None


def _is_torchs(name: str, value: Any) -> bool:
    return any(value is each for each in (None, state.ATTENTION, state.native_function(name), *_MODULES))


class Replay(NamedTuple):
    kernel: Callable[..., bool]  # takes the result, and then the op's tensors
    result: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes, strides and dtype
    has_same_tensors: Callable[..., bool]
    has_same_state: Callable[[], bool]

    def run(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """None if the call is not like the recorded one after all, or the kernel declines it."""
        is_plain = torch.backends.cuda.flash_sdp_enabled() and not state.is_transforming()
        if not (is_plain and self.has_same_state() and self.has_same_tensors(*tensors)):
            return None
        result = empty_strided_cpu(*self.result)
        return result if self.kernel(result, *tensors) else None


class _Recording(TorchFunctionMode):
    """Follows each view back to its base. Any other step, or a second attention, spoils the recording."""

    def __init__(self, args: Sequence[Any], find_kernel: FindKernel) -> None:
        super().__init__()
        self._find_kernel = find_kernel
        self._tensors = [each for each in args if type(each) is Tensor]
        # By id, each view with its base and that one's position. The result of the attention will be the first base.
        self._known = {id(each): (each, each, position) for position, each in enumerate(self._tensors, 1)}
        are_plain = all(type(each) in (Tensor, *_CONSTANTS) for each in args)
        self._is_spoilt = not are_plain or len(self._known) < len(self._tensors)
        self._attention: tuple[NativeFunction, list[Any]] | None = None  # with its operands and its result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is state.ATTENTION and self._attention is None and not self._is_spoilt:
            given = named(args, kwargs)
            if has_plain_options(given) and (kernel := self._find_kernel(given)) is not None:
                operands = list(map(given.get, OPERANDS))
                result = kernel(*operands)
                self._attention, self._known[id(result)] = (kernel, [*operands, result]), (result, result, 0)
                return result
        result = function(*args, **kwargs)
        self._is_spoilt = self._is_spoilt or not self._follows(function.__name__, args, kwargs, result)
        return result

    def _follows(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
        if not args or id(args[0]) not in self._known or not _are_constants([*args[1:], *kwargs.values()]):
            return False
        if name not in _VIEWS:
            return name in ("__get__", "size", "dim")  # the only attribute that the bytecode can get is the shape
        _, base, position = self._known[id(args[0])]
        views = result if isinstance(result, tuple) else (result,)
        self._known.update({id(view): (view, base, position) for view in views})
        return all(view.untyped_storage() is base.untyped_storage() for view in views)

    def _view(self, tensor: Tensor) -> View:
        _, base, position = self._known[id(tensor)]
        return View(position, tensor.data_ptr() - base.data_ptr(), tuple(tensor.shape), tensor.stride())

    def replay(self, result: Any) -> Replay | None:
        if self._is_spoilt or self._attention is None or id(result) not in self._known:
            return None
        (kernel, operands), tensors = self._attention, self._tensors
        if self._view(result).base != 0 or result.numel() != operands[-1].numel():
            return None
        return Replay(
            kernel.on_views([None if each is None else self._view(each) for each in operands]),
            (tuple(result.shape), result.stride(), result.dtype),
            state.tensor_checker(tensors, [each.shape for each in tensors], [each.stride() for each in tensors]),
            state.state_checker(),
        )


def _are_constants(values: Sequence[Any]) -> bool:
    return all(_are_constants(each) if isinstance(each, tuple | list) else type(each) in _CONSTANTS for each in values)


class _Function(NamedTuple):
    function: Any
    code: types.CodeType | None
    bindings: list[Binding] | None
    replays: dict[tuple[Any, ...], Replay | None]  # by the shapes and constants among the arguments
    seen: set[tuple[Any, ...]]


class Replays:
    """Stands for the function by which the glue calls an op. `otherwise` takes the calls that have no replay.

    A geometry is recorded when it comes a second time, so sizes that never repeat cost little.
    """

    def __init__(self, call: Any, otherwise: Callable[..., Any], find_kernel: FindKernel) -> None:
        self._call, self._current, self._otherwise, self._find_kernel = call, call.kernel, otherwise, find_kernel
        self._known = _Function(None, None, None, {}, set())

    def call(self, *args: Any, **kwargs: Any) -> Any:
        known, function = self._known, self._current()
        if function is not known.function or (known.code and function.__code__ is not known.code):
            code = function.__code__ if type(function) is types.FunctionType else None
            known = self._known = _Function(function, code, _bindings(function), {}, set())
        if known.bindings is None:
            return self._otherwise(*args, **kwargs)
        for scope, name, value in known.bindings:
            if scope.get(name) is not value:
                return self._otherwise(*args, **kwargs)
        key = (*[each.shape if isinstance(each, Tensor) else each for each in args], *kwargs.values())
        try:
            replay = known.replays.get(key)
        except TypeError:  # one of them is a list
            return self._otherwise(*args, **kwargs)
        if replay is not None and (result := replay.run([each for each in args if type(each) is Tensor])) is not None:
            return result
        if key in known.replays:
            return self._otherwise(*args, **kwargs)
        return self._learn(known, key, args, kwargs)

    def _learn(self, known: _Function, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if key not in known.seen:
            if len(known.seen) >= _MOST_GEOMETRIES:
                known.seen.clear()
                known.replays.clear()
            known.seen.add(key)
            return self._otherwise(*args, **kwargs)
        with _Recording(args, self._find_kernel) as recording:
            result = self._call(*args, **kwargs)
        known.replays[key] = recording.replay(result)
        return result
