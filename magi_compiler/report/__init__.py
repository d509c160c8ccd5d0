"""`explain`: what the compiler did for a decorated model or function, as data. Text and HTML are views of it."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, overload

import torch

from magi_compiler import containers
from magi_compiler.code_names import cell_values
from magi_compiler.errors import TargetError
from magi_compiler.frontend.decoration import Decoration, live_decorations
from magi_compiler.frontend.entries import EntryMethod
from magi_compiler.frontend.module_calls import ModuleCall, working_module
from magi_compiler.frontend.target import Target
from magi_compiler.frontend.wrappers import BoundMethod, CompiledFunction, InstanceMethod, is_decorated_member
from magi_compiler.integrations import conventions, lightning
from magi_compiler.report.collect import report_of
from magi_compiler.report.model import Report, Reports

__all__ = ["Report", "Reports", "explain"]

_ALL: Any = object()
_WRAPPERS = (InstanceMethod, BoundMethod, CompiledFunction, ModuleCall)
_MAX_DEPTH = 40  # each hook on a method puts it a few steps further away


@overload
def explain() -> Reports: ...
@overload
def explain(target: Any) -> Report: ...


def explain(target: Any = _ALL) -> Report | Reports:
    """Report what the compiler did for a decorated function, method, instance or class.

    A class's report covers all its instances. For a pipeline, or another object that holds decorated modules, the
    report covers those. With no argument, return the reports of all live decorated objects, by qualified name.
    """
    if target is _ALL:
        reports = Reports()
        for decoration in live_decorations():
            names = (
                f"{decoration.name} #{number}" if number > 1 else decoration.name
                for number in range(1, len(reports) + 2)
            )
            reports[next(name for name in names if name not in reports)] = report_of([decoration])
        return reports
    if found := _sources(target):
        return report_of(found)
    name = getattr(target, "__name__", type(target).__name__)
    inside = (each for module in containers.modules_held_by(target).values() for each in module.modules())
    if found := list(dict.fromkeys(source for each in inside for source in _sources(each))):
        return dataclasses.replace(report_of(found), name=name, tag=name)
    raise TargetError(f"{name} is not decorated with magi_compile. Pass the class, instance or function that is.")


def _sources(target: Any) -> list[Decoration | Target]:
    if isinstance(target, ModuleCall):
        return [target.target] if target.is_in_use() else _sources(working_module(target.module))
    if isinstance(target, CompiledFunction):
        return [target.target if target.is_one_of_many() else target.decoration]
    if isinstance(target, BoundMethod | InstanceMethod):
        return [target.resolve()[0]]
    if isinstance(getattr(target, "__func__", None), CompiledFunction):  # a classmethod or staticmethod
        return [target.__func__.decoration]
    kind = target if isinstance(target, type) else type(target)
    in_class = [each for base in kind.__mro__ for each in vars(base).values() if is_decorated_member(each)]
    if isinstance(target, type):
        return [source for each in in_class for source in _sources(each)]
    own = [source for each in _own_wrappers(target) for source in _sources(each)]
    bound = [
        each.target_for(target) if isinstance(each, CompiledFunction) else each.__func__.decoration for each in in_class
    ]
    return list(dict.fromkeys([*own, *bound]))


def _own_wrappers(target: Any) -> Iterator[Any]:
    """Yield the `magi_compile` wrappers of an object's methods, even those behind a library's hooks.

    That includes the wrappers of submodules that were compiled along with it, as for `generate` or Lightning.
    """
    members = getattr(target, "__dict__", {})
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        yield from _wrappers_inside(target) if hasattr(target, "__wrapped__") else ()
        return
    for name, member in sorted(members.items(), key=lambda item: item[0] != "forward"):
        if isinstance(member, InstanceMethod | CompiledFunction | ModuleCall) or callable(
            getattr(type(target), name, None)
        ):
            yield from _wrappers_inside(member, target)
    for part in conventions.modules_run_by_generate(target):
        if "forward" in vars(part):
            yield from _wrappers_inside(part.forward, part)
    for layer in target.modules() if lightning.steps_of(target) else ():
        yield from (each for each in vars(layer).values() if isinstance(each, EntryMethod))


def _wrappers_inside(value: Any, owner: Any = None) -> Iterator[Any]:
    """Find the `magi_compile` wrappers inside a hook, by searching closures, partials and objects but `owner`."""

    def held_by(each: Any) -> list[Any]:
        if each is owner or isinstance(each, (type, types.ModuleType, torch.nn.Module, *_WRAPPERS)):
            return []
        held = [member for member in getattr(each, "__dict__", {}).values() if callable(member)]
        if isinstance(each, functools.partial):
            held += [each.func, *each.args, *each.keywords.values()]
        elif isinstance(each, types.MethodType):
            held += [each.__func__, each.__self__]
        elif isinstance(each, types.FunctionType):
            held += cell_values(each)
        return held

    return (each for each in containers.reachable([value], held_by, _MAX_DEPTH) if isinstance(each, _WRAPPERS))
