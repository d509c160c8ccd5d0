"""`explain`: what the compiler did for a target, as data. Text and HTML are views of it."""

from typing import Any, overload

from magi_compiler.errors import TargetError
from magi_compiler.frontend.decoration import Decoration, live_decorations
from magi_compiler.frontend.target import Target
from magi_compiler.frontend.wrappers import BoundMethod, CompiledFunction, InstanceMethod
from magi_compiler.report.collect import report_of
from magi_compiler.report.model import Report, Reports

__all__ = ["Report", "Reports", "explain"]

_ALL: Any = object()


@overload
def explain() -> Reports: ...
@overload
def explain(target: Any) -> Report: ...


def explain(target: Any = _ALL) -> Report | Reports:
    """The report for a decorated function, method or instance; for a class, one that covers all its instances.

    With no target, the reports of all that are alive, by qualified name.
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
    if not (found := _sources(target)):
        name = getattr(target, "__name__", type(target).__name__)
        raise TargetError(f"{name} is not decorated with magi_compile. Pass the class, instance or function that is.")
    return report_of(found)


def _sources(target: Any) -> list[Decoration | Target]:
    if isinstance(target, CompiledFunction):
        return [target.decoration]
    if isinstance(target, BoundMethod | InstanceMethod):
        return [target.parts()[0]]
    if isinstance(getattr(target, "__func__", None), CompiledFunction):  # a classmethod or staticmethod
        return [target.__func__.decoration]
    kind = target if isinstance(target, type) else type(target)
    in_class = [each for base in kind.__mro__ for each in vars(base).values() if _is_wrapper(each)]
    if isinstance(target, type):
        return [source for each in in_class for source in _sources(each)]
    members = getattr(target, "__dict__", {})
    own = [
        source
        for each in members.values()
        if isinstance(each, InstanceMethod | CompiledFunction)
        for source in _sources(each)
    ]
    bound = [
        each.target_for(target) if isinstance(each, CompiledFunction) else each.__func__.decoration for each in in_class
    ]
    return [*own, *bound]


def _is_wrapper(member: Any) -> bool:
    return isinstance(member.__func__ if isinstance(member, staticmethod | classmethod) else member, CompiledFunction)
