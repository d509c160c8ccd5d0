"""Running `generate()` with a faster decoding loop: `cpu_loop.py` on a CPU, and a deferred stop check on a GPU.

transformers has no hook for either, and patching its module would affect other threads. So each call runs on copies of
`generate` and `_sample`, which have the library's own code but other values for a few globals.
"""

import functools
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from magi_compiler import waits
from magi_compiler._torch import frames
from magi_compiler.integrations.transformers import cpu_loop
from magi_compiler.integrations.transformers.generation import PREPARE_STEP
from magi_compiler.integrations.transformers.stock import IsUnchanged, home, inherits, is_stock

GENERATE = "generate"
_KNOWN_RELEASES = {f"5.{minor}" for minor in range(17, 28)}
_BETWEEN_STEPS = ("_has_unfinished_sequences", PREPARE_STEP)  # what the loop calls from a stop check to `forward`


def is_known(model: Any) -> bool:
    """Whether the model uses transformers' own `generate()`, from a release that this module supports."""
    release = ".".join(sys.modules["transformers"].__version__.split(".")[:2])
    return release in _KNOWN_RELEASES and inherits(model, GENERATE) and hasattr(home(), "StopCheck")


def quick_generate(model: Any, is_unchanged: IsUnchanged) -> Callable[..., Any]:
    """Return an unbound copy of the model's `generate`, which gets our loop when it looks up `_sample`."""

    def look_up(owner: Any, name: str, *default: Any) -> Any:
        found = getattr(owner, name, *default)
        if owner is type(model) and name == "_sample" and inherits(model, name):
            return functools.wraps(found)(functools.partial(_sample, is_unchanged))
        return found

    return _with_globals(type(model).generate, getattr=look_up)


def _sample(is_unchanged: IsUnchanged, model: Any, input_ids: Tensor, **arguments: Any) -> Any:
    stock, config = type(model)._sample, arguments["generation_config"]
    if not _is_asynchronous(input_ids):
        if cpu_loop.takes(model, is_unchanged, input_ids, arguments):
            return cpu_loop.sample(model, is_unchanged, input_ids, **arguments)
        return stock(model, input_ids, **arguments)
    if arguments.get("streamer") is not None or arguments.get("synced_gpus"):
        return stock(model, input_ids, **arguments)
    has_static_cache = any(getattr(each, "is_compileable", False) for each in arguments.values())
    # An abandoned call leaves the loop, whose scores are then lost. With a static cache, the loop calls torch.compile.
    may_abandon = not (config.return_dict_in_generate or has_static_cache)
    criteria = arguments["stopping_criteria"] = _Criteria(arguments["stopping_criteria"])
    check = _LateStopCheck(criteria, lambda: may_abandon and _reaches_forward_unseen(model, is_unchanged))
    try:
        return _with_globals(stock, StopCheck=lambda streamer: check)(model, input_ids, **arguments)
    except Exception:
        if not check.has_finished():  # which also hides an error in preparing a step that eager would not make
            raise
    finally:
        waits.defer(None)
    return check.text


def _is_asynchronous(tensor: Tensor) -> bool:
    return tensor.is_cuda


class _Finished(Exception):
    """Raised to abandon a call of `forward`, when the step before it turns out to have been the last."""


class _Criteria(list[Any]):
    """Wraps `generate()`'s stopping criteria, and keeps the token ids that they were last called with as `text`."""

    def __init__(self, criteria: Any) -> None:
        super().__init__(criteria)
        self._criteria, self.max_length = criteria, criteria.max_length
        self._limits = [each for each in criteria if type(each) is home().MaxLengthCriteria]
        are_stock = all(is_stock(type(each).__call__) for each in (criteria, *self._limits))
        self.go_by_length = are_stock and len(self._limits) == len(criteria)

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.text = input_ids
        return self._criteria(input_ids, *args, **kwargs)

    def leave_room(self, length: int) -> bool:
        return all(length < each.max_length for each in self._limits)


class _LateStopCheck:
    """Replaces transformers' `StopCheck`, which waits for the GPU at each step to see if all sequences have ended.

    This class defers the wait until the next step is ready to launch. It skips the wait while the only criterion is a
    maximum length that has not been reached.
    """

    def __init__(self, criteria: _Criteria, can_defer: Callable[[], bool]) -> None:
        self._stock, self._criteria, self._can_defer = home().StopCheck(None), criteria, can_defer
        self._is_finished = False
        self.text: Tensor | None = None  # as of the step whose check was put off

    def __call__(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        waits.settle()  # which `forward` has done, unless the loop has called something else in its place
        has_room = self._criteria.leave_room(length)
        if has_room and self._criteria.go_by_length:
            return False
        ask: Callable[[], bool] = functools.partial(self._stock, unfinished, tokens, length)
        if not (has_room and self._can_defer()):
            return ask()
        self.text = self._criteria.text
        waits.defer(functools.partial(self._stop_if, ask))
        return False

    def _stop_if(self, ask: Callable[[], bool]) -> None:
        self._is_finished = ask()
        if self._is_finished:
            raise _Finished

    def has_finished(self) -> bool:
        with suppress(_Finished):
            waits.settle()
        return self._is_finished

    def finish(self) -> int:
        """Return the number of extra steps that transformers' loop must undo, which is always 0 here."""
        return 0


def _reaches_forward_unseen(model: Any, is_unchanged: IsUnchanged) -> bool:
    """Whether the loop runs no code of the user's between a stop check and our compiled `forward`."""
    if not (frames.is_module_call(model.__call__) and frames.only_calls_forward(model) and is_unchanged("forward")):
        return False
    return all(map(is_unchanged, _BETWEEN_STEPS))


def _with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of the function that sees these globals. Its decorators are copied too, and call the copy."""
    scope, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = {**scope, **names}
    else:
        replacement = types.CellType(_with_globals(inner, **names))
        closure = tuple(replacement if cell.cell_contents is inner else cell for cell in closure)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
