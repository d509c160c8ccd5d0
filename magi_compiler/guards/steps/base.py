"""The base class of guard steps, the steps that load a value, and the list of steps that a program stores."""

import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from magi_compiler.guards import accessors
from magi_compiler.guards.checker import ABSENCE, Op
from magi_compiler.guards.steps.context import NOT_IMPORTED, BindContext
from magi_compiler.integrations import einops

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform():
        return lambda kind: kind


KINDS: dict[tuple[str, int], type["GuardStep"]] = {}  # by the name and the length of a stored step
_new = tuple.__new__


@dataclass_transform()
class GuardStep(tuple[Any, ...]):
    """The base of every kind of step. A subclass annotates its fields, and takes them by position.

    `Length(2).at(5)` checks that the value in register 5 has two items. It is the tuple `("Length", 5, 2)`, which is
    also how it is stored. A named tuple or a dataclass for each kind would add milliseconds to a warm start.
    """

    # Where the value that it looks at is. A step that looks at none, or at several, leaves it at 0.
    register = property(operator.itemgetter(1))

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__, 2 + len(cls.__annotations__)] = cls
        for position, name in enumerate(cls.__annotations__, 2):
            setattr(cls, name, property(operator.itemgetter(position)))

    def __new__(cls, *fields: Any) -> "GuardStep":
        return _new(cls, (cls.__name__, 0, *fields))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (tuple(self),)

    def at(self, register: int) -> "GuardStep":
        return _new(type(self), (self[0], register, *self[2:]))

    def check(self, context: BindContext, value: Any) -> None:
        """Check the value in the step's register, and emit the instructions that check the same on later calls.

        Raises `Mismatch` if the step does not hold.
        """
        raise NotImplementedError


def _restored(row: tuple[Any, ...]) -> GuardStep:
    return _new(KINDS[row[0], len(row)], row)


class Load(GuardStep):
    """A step that reads an attribute, an item or the like from a register's value, into the next register."""

    accessor: str  # how to look: "attr", "item", or another accessor in `accessors.py`
    key: Any  # an attribute's name, a position, the Python source or the register of an item's key, or None

    def check(self, context: BindContext, value: Any) -> None:
        op, operand = accessors.lower(self.accessor, self.key, value)
        context.emit(op, self.register, operand)
        try:
            found = accessors.perform(op, context.values[operand] if op is Op.ITEM_AT else operand, value)
        except ABSENCE:
            raise context.mismatch(f"{context.name(len(context.values))}: present -> absent") from None
        context.values.append(found)


class LoadModule(GuardStep):
    """A step that puts an imported module in the next register."""

    name: str

    def check(self, context: BindContext, value: Any) -> None:
        module = sys.modules.get(self.name, NOT_IMPORTED)
        if module is NOT_IMPORTED:
            context.not_imported.append(self.name)
        if self.name == einops.BACKENDS_MODULE:
            einops.fill_backend_cache()
        context.emit(Op.CONST, 0, module)
        context.values.append(module)


class Guards(NamedTuple):
    """The guards of one compiled trace, as data that can be cached. `bind.bind` checks them against a call."""

    roots: list[str]  # the names of the target's function and its parameters
    steps: list[GuardStep]
    weights: list[int]  # the registers of the weights, which the checker hands to the bytecode
    live: Sequence[Any] = ()  # objects that tie the guards and the bytecode to this process

    @property
    def torch_state(self) -> dict[str, Any]:
        """The grad mode, autocast and other global state that the guards require, from their first step."""
        return self.steps[0].expected  # type: ignore[attr-defined, no-any-return]

    def name_of(self, register: int) -> str:
        """Name a register's value as the user would write it, such as `self.layers.3.eps`."""
        loads = [step for step in self.steps if isinstance(step, Load | LoadModule)]

        def path_to(register: int) -> str:
            if register < len(self.roots):
                return self.roots[register]
            step = loads[register - len(self.roots)]
            if isinstance(step, LoadModule):
                return step.name
            key = path_to(step.key) if step.accessor == accessors.BY_KEY else step.key
            return accessors.extended(path_to(step.register), step.accessor, key)

        return accessors.without_plumbing(path_to(register))

    def to_json(self) -> list[Any]:
        return [self.roots, self.steps, self.weights]

    @classmethod
    def from_json(cls, data: Any) -> "Guards":
        """Rebuild guards from `to_json`'s data. Raises TypeError, ValueError or LookupError if it is malformed."""
        roots, steps, weights = data
        return cls(list(map(str, roots)), [_new(KINDS[row[0], len(row)], row) for row in steps], list(weights))
