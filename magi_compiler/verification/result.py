"""`Verification`, the result of `verify`."""

from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["not compiled", "eager", "trace", "cuts", "pass", "backend", "matrix kernel", "runtime", "cache"]

_SHOWN = 8  # differences


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify`: true if compiled code ran and gave eager's answer. Print it for the details."""

    name: str
    stage: Stage | None = None  # the first that differs
    cause: str = ""  # the same as a sentence, with a remedy
    piece: int | None = None  # numbered as in the report, if one piece is at fault
    where: list[str] = field(default_factory=list)  # the modules that this piece runs
    differences: list[str] = field(default_factory=list)  # one for each value that differs
    compared: dict[str, int] = field(default_factory=dict)  # how many tensors of each kind agreed
    notes: list[str] = field(default_factory=list)  # from the report of the compiled copy

    def __bool__(self) -> bool:
        return self.stage is None

    def __repr__(self) -> str:
        if self:
            counts = ", ".join(f"{kind}: {count}" for kind, count in self.compared.items())
            lines = [f"{self.name} agrees with eager ({counts})."]
        else:
            lines = [f"{self.name} is not verified. {self.cause}", *self.differences[:_SHOWN]]
            if len(self.differences) > _SHOWN:
                lines.append(f"and {len(self.differences) - _SHOWN} more")
        return "\n  ".join([*lines, *(f"Note: {note}" for note in self.notes)])
