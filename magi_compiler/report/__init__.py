"""`explain`: what the compiler did for a target, as data."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from magi_compiler.errors import TargetError
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.target import Family, Target
from magi_compiler.frontend.wrappers import BoundMethod, CompiledFunction, InstanceMethod


@dataclass(frozen=True)
class Report:
    """Counts are for this process."""

    tag: str
    traces: int
    cache_hits: int  # programs read from disk
    piece_compiles: int
    eager_calls: int
    pieces: int  # calls of compiled pieces in the latest program
    unique_pieces: int
    reasons: list[str]  # why each trace happened, in order
    notes: list[str]  # what could not be compiled or stored, and damage found in the cache
    seconds: dict[str, float]  # by stage

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        lines = [
            f"{self.tag}",
            f"  traces {self.traces}, cache hits {self.cache_hits}, piece compiles {self.piece_compiles}, "
            f"eager calls {self.eager_calls}",
            f"  pieces {self.pieces}, of which distinct {self.unique_pieces}",
            *(f"  trace {number}: {reason}" for number, reason in enumerate(self.reasons, 1)),
            *(f"  note: {note}" for note in self.notes),
        ]
        if stages := [f"{stage} {seconds:.2f} s" for stage, seconds in self.seconds.items() if seconds >= 0.005]:
            lines.append(f"  time: {', '.join(stages)}")
        return "\n".join(lines)


def explain(target: Any) -> Report:
    """The report for a decorated function, method or instance. For a class it covers all the instances."""
    found = _sources(target)
    if not found:
        name = getattr(target, "__name__", type(target).__name__)
        raise TargetError(f"{name} is not decorated with magi_compile. Pass the class, instance or function that is.")
    total = Record()
    for source in found:
        total.absorb(source.record)
    first = found[0]
    return Report((first if isinstance(first, Family) else first.family).options.tag, **vars(total))


def _sources(target: Any) -> list[Family | Target]:
    if isinstance(target, CompiledFunction):
        return [target.family]
    if isinstance(target, BoundMethod | InstanceMethod):
        return [target.parts()[0]]
    if isinstance(getattr(target, "__func__", None), CompiledFunction):  # a classmethod or staticmethod
        return [target.__func__.family]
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
        each.target_for(target) if isinstance(each, CompiledFunction) else each.__func__.family for each in in_class
    ]
    return [*own, *bound]


def _is_wrapper(member: Any) -> bool:
    return isinstance(member.__func__ if isinstance(member, staticmethod | classmethod) else member, CompiledFunction)
