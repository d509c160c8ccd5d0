"""Deciding whether to compile one of torch's own Python functions when code beside a graph break calls it."""

import enum
import inspect
import os
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from magi_compiler._torch import attributes
from magi_compiler._torch.names import names_in, word_in
from magi_compiler._torch.versions import is_versioned_file

REGION = "magi_region"  # the name of the code of each region, which `frontend/breaks/regions.py` describes
SIZE_LOOP = "A loop's count follows the size of a tensor"  # the cause of the break that `size_loops.py` makes
MODULE_CALL = nn.Module.__call__
_INNER_CALL = getattr(nn.Module, attributes.INNER_CALL)
_DISABLED = word_in("torch._dynamo.eval_frame", "_torchdynamo_disable")
_COMPILED_CALL, *_CALLS = names_in("torch.nn:Module", "_compiled_call_impl", "_wrapped_call_impl", "_call_impl")
_HOOKS = names_in("torch.nn:Module()", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The functions that lie between a call and the user's code that it runs, by file.
_PASSING = {
    "nn/modules/module.py": {*_CALLS, "inner"},
    "nn/parallel/distributed.py": {"forward", word_in("torch.nn.parallel.distributed", "_run_ddp_forward")},
    "utils/_contextlib.py": {"decorate_context"},
    "amp/autocast_mode.py": {"decorate_autocast"},
}


class Treatment(enum.Enum):
    TRACE = enum.auto()
    PASS_THROUGH = enum.auto()  # it runs in Python, and what it calls may be compiled
    CALL = enum.auto()  # it is left as it is, with all that it calls


def treatment_of(function: types.FunctionType) -> Treatment:
    if vars(function).get(_DISABLED):
        return Treatment.CALL
    return (
        treatment_of_torchs(function.__code__) if is_versioned_file(function.__code__.co_filename) else Treatment.TRACE
    )


def treatment_of_torchs(code: types.CodeType) -> Treatment:
    """Classify a function of torch's. Only a layer's `forward` is traced: others are single ops or bookkeeping."""
    file = code.co_filename.removeprefix(_TORCH).replace(os.sep, "/")
    if code.co_name in _PASSING.get(file, ()):
        return Treatment.PASS_THROUGH
    is_layer = file.startswith("nn/modules/") and code.co_name.startswith("forward")
    return Treatment.TRACE if is_layer else Treatment.CALL


def suspends(code: types.CodeType) -> bool:
    return bool(code.co_flags & _SUSPENDS)


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


def runs_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs hooks, its own or those for all modules, or another `_call_impl`."""
    is_replaced = getattr(getattr(module, attributes.INNER_CALL), "__func__", None) is not _INNER_CALL
    return is_replaced or has_hooks(module) or any(map(vars(modules).get, attributes.GLOBAL_HOOKS))


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return getattr(module, _COMPILED_CALL) is not None


def only_calls_forward(module: Any) -> bool:
    """Whether `nn.Module.__call__` would do nothing else."""
    return not runs_hooks(module) and not is_compiled_in_place(module)


def is_module_call(method: Any) -> bool:
    """Whether a bound method is torch's own `Module.__call__`, or the `_call_impl` that `Module.compile` compiles."""
    return type(method) is types.MethodType and method.__func__ in (MODULE_CALL, getattr(nn.Module, _CALLS[-1]))


def call_named(module: nn.Module, name: str) -> Any:
    """Look up a module's call method, skipping FX's `__call__`, which only adds to tracebacks and is untraceable."""
    if name != "__call__":
        return getattr(module, name)
    is_fxs = isinstance(module, torch.fx.GraphModule) and all(
        base.__module__.startswith("torch.") for base in type(module).__mro__ if "__call__" in vars(base)
    )
    return types.MethodType((nn.Module if is_fxs else type(module)).__call__, module)  # never the instance's own


def extra_keywords(code: types.CodeType, names: Iterable[str]) -> frozenset[str]:
    """The keyword names that match no parameter of the function, and so arrive in its `**kwargs`."""
    return frozenset(names).difference(
        code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    )
