"""A program's guards, as data: a list of steps, of which each loads a value or checks one.

Values are held in numbered registers. The roots (the target's function, then its arguments) fill the first ones, and
each load fills the next.

To add a kind of guard:

1. Define its step here.
2. Write the function that checks it in `checks/`, and list that in `bind.CHECKS`.
3. Produce the step: in `rules.py` for a guard that Dynamo has, or in `relations.py` for one that Dynamo lacks.
"""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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


def _restored(row: tuple[Any, ...]) -> GuardStep:
    return _new(KINDS[row[0], len(row)], row)


# Loads


class Load(GuardStep):
    """Looks into the value, and puts what it finds in the next register."""

    accessor: str  # how to look: "attr", "item", or another accessor in `accessors.py`
    key: Any  # an attribute's name, a position, the Python source or the register of an item's key, or None


class LoadModule(GuardStep):
    """Puts an imported module in the next register."""

    name: str


# Identity. Each object that the trace depended on has a numbered slot, by which the bytecode names it.


class Identity(GuardStep):
    """The value fits the description, and is the same object wherever else its slot is used."""

    slot: int
    description: str | None


class TypeIs(GuardStep):
    """The value's type fits the description, and is the same class wherever else its slot is used."""

    slot: int
    description: str | None


class GlobalsOf(GuardStep):
    """The value is the globals of the described module, and is the same dict wherever else its slot is used."""

    slot: int
    description: str | None


class LiveIdentity(GuardStep):
    """The value is the very object that was traced, so the program cannot be stored."""

    position: int  # in `Guards.live`


class SameAs(GuardStep):
    """The value is the object that another register holds."""

    other: int


class Distinct(GuardStep):
    """Each register in `apart` holds an object that no other listed one holds. Registers in `rest` may share."""

    apart: list[int]
    rest: list[int]


class ClassTest(GuardStep):
    """`isinstance` or `issubclass` gives the same answer for the value and the class in register `base`."""

    test: str
    base: int
    expected: bool


# Values and containers


class Equals(GuardStep):
    """The value is this constant."""

    source: str  # in Python


class Contents(GuardStep):
    """A value that is no plain constant, such as a dataclass, has these contents."""

    text: str  # from `fingerprint/contents.py`


class NotNone(GuardStep):
    """The value is anything but None."""


class Length(GuardStep):
    """The container has this many items."""

    expected: int


class Keys(GuardStep):
    """The mapping has exactly these keys."""

    source: str  # a tuple, in Python
    is_ordered: bool


class Contains(GuardStep):
    """The dict or set has, or lacks, a constant key."""

    source: str
    expected: bool


class HasMember(GuardStep):
    """The dict or set has, or lacks, the object in register `member`."""

    member: int
    expected: bool


class HasAttr(GuardStep):
    """The value has, or lacks, an attribute."""

    name: str
    expected: bool


# Tensors


class TensorMatch(GuardStep):
    """The value is a tensor with this metadata. On later calls, the next `TensorsEnd` does the check."""

    type_name: str
    dtype: str
    device: str  # "cpu or cuda:0" for an offloaded weight, which may be on either
    requires_grad: bool
    dispatch_keys: str
    sizes: list[int | None]  # None stands for a dynamic size or stride
    strides: list[int | None]


class TensorsEnd(GuardStep):
    """All tensors so far match and are distinct objects. One such step follows the arguments, and one the rest."""


class Shapes(GuardStep):
    """Conditions on dynamic sizes and scalars hold."""

    conditions: list[str]  # Python with a field for each term, such as "{t0} % 8 == 0"
    terms: dict[str, tuple[int, str]]  # for each field a register and what to ask its value, such as (1, ".size(0)")


class Overlaps(GuardStep):
    """Of the graph's inputs, exactly these pairs share memory that is written to."""

    registers: list[int]
    written: list[int]  # these and the pairs are positions in `registers`
    pairs: list[tuple[int, int]]


# The process


class TorchState(GuardStep):
    """Grad mode, autocast and the rest of torch's state are as they were. Every program starts with this."""

    expected: dict[str, Any]  # None stands for any value


class Gpu(GuardStep):
    """The GPU is of the same model."""

    number: int
    description: str


class Dependency(GuardStep):
    """A custom op or a function that the compiled code calls has the same fingerprint."""

    name: str
    fingerprint: str


class SameBehaviour(GuardStep):
    """The value is a class whose code a backend compiles in, and it has the same fingerprint."""

    fingerprint: str


class ConstantResult(GuardStep):
    """The value is a function that is assumed constant, and it returns the same. Only linking calls it."""

    arguments: list[int | str]  # an object's register or a literal's source, with the keyword arguments last
    keywords: list[str]
    result: str


class DynamoCheck(GuardStep):
    """Dynamo's own checker accepts the roots. It stands in for guards that have no step, and cannot be stored."""

    position: int  # in `Guards.live`


class Guards(NamedTuple):
    """All that must hold for one program to give eager's answer. `bind.bind` checks it against a call."""

    roots: list[str]  # the names of the target's function and its parameters
    steps: list[GuardStep]
    weights: list[int]  # the registers of the weights, which the checker hands to the bytecode
    live: Sequence[Any] = ()  # objects that tie the guards and the bytecode to this process

    @property
    def torch_state(self) -> dict[str, Any]:
        return next(step.expected for step in self.steps if isinstance(step, TorchState))

    def to_json(self) -> list[Any]:
        return [self.roots, self.steps, self.weights]

    @classmethod
    def from_json(cls, data: Any) -> "Guards":
        """Rebuild guards from `to_json`'s data. Raises TypeError, ValueError or LookupError if it is malformed."""
        roots, steps, weights = data
        return cls(list(map(str, roots)), [_new(KINDS[row[0], len(row)], row) for row in steps], list(weights))
