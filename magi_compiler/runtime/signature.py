"""Binding a call's arguments to parameters, so that `f(x, y=1)`, `f(x, 1)` and `f(x)` share compiled code."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

ENTRY_FILE = "<magi_compiler entry>"  # of the function at which each of our traces starts
AS_WRITTEN = "magi_as_written"  # on a function that we made: the user's expression for each name that we made up
_Parameter = inspect.Parameter
FUNCTION = "magi_function"
_ANYTHING = inspect.Signature(
    [_Parameter("args", _Parameter.VAR_POSITIONAL), _Parameter("kwargs", _Parameter.VAR_KEYWORD)]
)
_PASSED: dict[Any, str] = {
    _Parameter.VAR_POSITIONAL: "*{0}",
    _Parameter.KEYWORD_ONLY: "{0}={0}",
    _Parameter.VAR_KEYWORD: "**{0}",
}


class Signature:
    """Binds a call's arguments to its roots: the function, and then one value for each of its parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        is_plain = isinstance(function, types.FunctionType)
        # The code shows the true parameters, whatever `__signature__` or `__wrapped__` claim.
        self.code = function.__code__ if is_plain else None
        self.defaults = function.__defaults__ if is_plain else None
        self.keyword_defaults = function.__kwdefaults__ if is_plain else None
        parameters, bind, self.entry = _generated(self.code)
        self.kinds = [parameter.kind for parameter in parameters]
        self.names = [getattr(function, "__name__", "function"), *(parameter.name for parameter in parameters)]
        self.bind = types.FunctionType(bind.__code__, {FUNCTION: function}, None, self.defaults)
        self.bind.__kwdefaults__ = self.keyword_defaults
        self.bind.__qualname__ = getattr(function, "__qualname__", "function")  # for the TypeError of a bad call

    def is_current(self, function: Any) -> bool:
        return function is self.function and (
            self.code is None
            or (
                function.__code__ is self.code
                and function.__defaults__ is self.defaults
                and function.__kwdefaults__ is self.keyword_defaults
            )
        )


@functools.lru_cache(maxsize=256)
def _generated(code: types.CodeType | None) -> tuple[list[_Parameter], types.FunctionType, types.FunctionType]:
    """Return the code's parameters, and two generated functions: `bind` and `entry`.

    `bind` turns a call's arguments into a tuple of the function and one value for each parameter. `entry` takes that
    tuple's items and makes the call. Dynamo starts its trace at `entry`.
    """
    signature = _ANYTHING
    if code is not None:
        signature = inspect.signature(
            types.FunctionType(code, {}, closure=tuple(types.CellType() for _ in code.co_freevars))
        )
    names = list(signature.parameters)
    roots = ", ".join([FUNCTION, *names])
    passed = ", ".join(_PASSED.get(p.kind, "{0}").format(p.name) for p in signature.parameters.values())
    scope: dict[str, Any] = {}
    source = f"def bind{signature}: return ({roots},)\ndef entry({roots}, magi_weights): return {FUNCTION}({passed})"
    exec(compile(source, ENTRY_FILE, "exec"), scope)
    return list(signature.parameters.values()), scope["bind"], scope["entry"]
