"""The body of `magi_compiler.compile`: checking the keywords, and wrapping each kind of callable."""

import dataclasses
import functools
import os
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from magi_compiler import backends
from magi_compiler._torch import frames, outer_compile
from magi_compiler._torch.optimized_module import OptimizedModule
from magi_compiler.config import CompileMode, get_compile_config
from magi_compiler.errors import TargetError, warn
from magi_compiler.frontend import keywords
from magi_compiler.frontend.decorate import decorate, prepare_offload
from magi_compiler.frontend.decoration import Options, decoration_for, qualified_name
from magi_compiler.frontend.module_calls import ModuleCall, working_module
from magi_compiler.frontend.target import Target
from magi_compiler.frontend.wrappers import BoundMethod, CompiledFunction, InstanceMethod

Compile = Callable[..., Any]
# Keywords that later releases of torch have added, and that we can honour. Targets never share their variants, which
# is what `isolate_recompiles` asks for.
_LATER_KEYWORDS = ("name", "recompile_limit", "isolate_recompiles")
_KEYWORDS = ("fullgraph", "dynamic", "backend", "mode", "options", "disable", *_LATER_KEYWORDS)


def compiled(model: Any, given: dict[str, Any], ours: Compile, torchs: Compile) -> Any:
    """Wrap `model` as the keywords in `given` ask, or hand it to torch's compile (`torchs`) if we cannot."""
    if not callable(model):
        raise TargetError(f"compile was given a {type(model).__name__}. Pass a module, a function or a method.")
    _check(given, torchs)
    if given.get("disable") or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return model
    if get_compile_config().compile_mode is CompileMode.TORCH_COMPILE:
        return torchs(model, **given)
    backend = given.get("backend") or outer_compile.default_backend()
    if (obstacle := _obstacle(model, backend, given)) is not None:
        result = torchs(model, **given)
        name = getattr(model, "__name__", type(model).__name__)
        warn(f"{name} goes to torch's own compile, where magi_compiler's checks and cache play no part: {obstacle}.")
        return result
    patch = keywords.Keywords(
        bool(given.get("fullgraph")),
        backend,
        given.get("mode") or "default",
        dict(given.get("options") or {}),
        given.get("recompile_limit"),
    )
    options = Options(given.get("name") or "", None, None, patch, given.get("dynamic"), is_drop_in=True)
    if type(model) is OptimizedModule and type(model.forward) is ModuleCall and frames.only_calls_forward(model):
        model = model.forward.module  # the earlier wrapper adds nothing
    if isinstance(model, nn.Module):
        call = _module_call(model, "__call__", options)
        return OptimizedModule(model, call, functools.partial(ours, **given), given)
    return _compiled_callable(model, options)


def _check(given: dict[str, Any], torchs: Compile) -> None:
    """Have torch validate a mode or options, so that the errors are its own. That imports Inductor, so is rare."""
    mode, options = given.get("mode"), given.get("options")
    if given.get("backend") not in (None, "inductor"):
        return
    if mode is not None and (options is not None or mode not in keywords.MODES):
        torchs(_check, mode=mode, options=options and dict(options), disable=True)
    elif chosen := keywords.inductor_options(options):
        torchs(_check, options=chosen, disable=True)


def _obstacle(model: Any, backend: Any, given: dict[str, Any]) -> str | None:
    """The reason why this call has to go to torch's own compile, or None."""
    if not (isinstance(backend, str) and backends.exists(backend)):
        return f"the backend {getattr(backend, '__name__', backend)!r} is not one of ours"
    if (mode := given.get("mode")) is not None and mode not in keywords.MODES:
        return f"we have no mode {mode!r}"
    if others := [name for name, value in given.items() if name not in _KEYWORDS and value is not None]:
        return f"we have nothing like {others[0]}"
    if (given.get("options") or {}).get("use_aoti"):
        return "we have nothing like use_aoti"
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript"
    if isinstance(code := getattr(model, "__code__", None), types.CodeType) and frames.suspends(code):
        return "it is a generator or a coroutine"
    return None


def _compiled_callable(model: Any, options: Options) -> Any:
    if isinstance(model, type):
        return decorate(model, options, None if issubclass(model, nn.Module) else "__call__")
    if isinstance(model, ModuleCall):
        return _module_call(model.module, model.name, options)
    if isinstance(model, CompiledFunction | BoundMethod | InstanceMethod):
        if not model.decoration.options.is_drop_in:  # the settings that it was decorated with stay in force
            return model
        model = model.original
    if frames.is_module_call(model):
        return _module_call(model.__self__, model.__name__, options)
    if isinstance(model, types.FunctionType) or isinstance(getattr(model, "__func__", None), types.FunctionType):
        return decorate(model, options, None)
    options = dataclasses.replace(options, tag=options.tag or getattr(model, "__name__", type(model).__name__))
    return CompiledFunction(model, options, options.config())


def _module_call(module: nn.Module, name: str, options: Options) -> ModuleCall:
    kind = type(working_module(module))
    options = dataclasses.replace(options, tag=options.tag or kind.__name__)
    target = Target(decoration_for(options, qualified_name(kind, "forward")), options.config())
    prepare_offload(module, target)
    return ModuleCall(module, name, target)
