"""`compile`, our drop-in replacement for `torch.compile`, and `install`, which patches it into torch.

`magi-compiler run` imports this file while torch is being imported, so it imports everything else on use.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

_DEFAULTS = {"fullgraph": False, "dynamic": None, "backend": None, "mode": None, "options": None, "disable": False}
# The functions of torch that call `torch.compile` for their own caller, as (module, name).
_ON_BEHALF = (("torch.nn.modules.module", "compile"), ("torch.compiler", "compile"))


class _Installed:
    is_on = False
    replaced: Callable[..., Any] | None = None  # the previous `torch.compile`, kept while ours can be reached


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
    **newer: Any,
) -> Any:
    """A drop-in replacement for `torch.compile`. It returns a compiled wrapper, and leaves the original eager.

    Args:
        model: a module, or any other callable. Left out, the result is a decorator with these keywords.
        fullgraph: whether a graph break is an error.
        dynamic: True makes every dim of the tensor arguments dynamic, and False none. The default infers them, and
            adds those that are seen to change.
        backend: "inductor", "eager" or a registered name. Any other goes to torch, with a warning.
        mode: one of torch's, such as "reduce-overhead" or "max-autotune".
        options: Inductor's settings, in place of a mode.
        disable: whether to return the model as it is.
        newer: keywords of later releases of torch, such as `name` and `recompile_limit`.
    """
    import torch

    if torch.compiler.is_dynamo_compiling():  # the trace that is under way covers the model
        return (lambda model: model) if model is None else model
    chosen = zip(_DEFAULTS, (fullgraph, dynamic, backend, mode, options, disable), strict=True)
    given: dict[str, Any] = {name: value for name, value in chosen if value is not _DEFAULTS[name]} | newer
    torchs = _Installed.replaced or torch.compile
    if _Installed.replaced is not None and _is_meant_for_torch(sys._getframe(1)):
        return torchs(model, **given)
    if model is None:
        return functools.partial(compile, **given)
    if torch.compiler.is_exporting():
        return model
    from magi_compiler.frontend.compiled import compiled

    return compiled(model, given, compile, torchs)


def install() -> None:
    """Replace `torch.compile`, and with it `Module.compile`, by our `compile` for the whole process.

    Call it before importing code that uses `@torch.compile` or `from torch import compile`.
    """
    import torch

    if compile not in _layers(torch.compile):
        _Installed.replaced, torch.compile = torch.compile, compile  # type: ignore[assignment]
    _Installed.is_on = True


def uninstall() -> None:
    """Undo `install`. What has been compiled meanwhile stays ours."""
    import torch

    if torch.compile is compile and _Installed.replaced is not None:
        _Installed.replaced, torch.compile = None, _Installed.replaced  # type: ignore[assignment]
    _Installed.is_on = False


def _layers(function: Any) -> Iterator[Any]:
    """The function and its `__wrapped__` chain. Lightning, for one, wraps whatever `torch.compile` it finds."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _is_meant_for_torch(caller: types.FrameType) -> bool:
    """Whether the call came from torch or this package, or through a wrapper that has outlasted `uninstall`.

    `torch.cond` and `flex_attention` call `torch.compile` to get a graph from Dynamo, and not for speed.
    """
    import torch

    wrappers = [getattr(each, "__code__", None) for each in _layers(torch.compile)]
    while caller.f_code in wrappers and caller.f_back is not None:
        if not _Installed.is_on:
            return True
        caller = caller.f_back
    module = str(caller.f_globals.get("__name__"))
    return module.partition(".")[0] in ("torch", "magi_compiler") and (module, caller.f_code.co_name) not in _ON_BEHALF
