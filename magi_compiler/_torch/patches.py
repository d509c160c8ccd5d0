"""The table of repairs: every change that this package makes to torch while it compiles.

A row is a function under `@repair` that yields its patches. It stands beside the code that those patches run:

    @repair(WRONG_RESULT, "test_that_fails_without_this_row", until=(2, 13), issue=12345)
    def name_of_the_row() -> Patches:
        yield Wrap(SomeClassOfTorchs, "method", hook)

`with name_of_the_row():` applies the patches, if this release of torch is in the row's range. The function runs anew
each time, so it may take arguments and keep state for one block. `table` lists all rows, and
`python tests/witnesses.py` runs each row's witness, the test that it names, with that row left out.
"""

import functools
import importlib
import pkgutil
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from magi_compiler._torch import versions
from magi_compiler._torch.undo import ABSENT, PerThread, assigned, undone

# The kinds of row, by what happens without it.
WRONG_RESULT = "wrong result"  # a call gives another result than eager, or another error
MISSING_GUARD = "missing guard"  # a program serves a later call that it does not fit
SPEED = "speed"  # a needless graph break, trace or slow step
HOOK = "our hook"  # torch is not at fault, but offers no other way in


class Patch(Protocol):
    """One temporary change to torch, such as wrapping a method. `applied` gives the context in which it holds."""

    @property
    def target(self) -> str: ...

    def applied(self, row: "Repair") -> AbstractContextManager[Any]: ...


Patches = Iterator[Patch]


@dataclass(frozen=True, eq=False)
class Repair:
    """One row of the table. Calling it gives a context manager that applies its patches."""

    patches: Callable[..., Patches]
    kind: str
    witness: str  # the name of a test that fails without the row, with part of a case's id in brackets if it has many
    since: tuple[int, int]  # the first release of torch that needs the row
    until: tuple[int, int]  # the last
    issue: int | None  # in pytorch/pytorch

    @property
    def name(self) -> str:
        return f"{self.patches.__module__.rpartition('.')[2]}.{self.patches.__name__.lstrip('_')}"

    @property
    def is_needed(self) -> bool:
        return self.since <= versions.release() <= self.until

    @contextmanager
    def __call__(self, *args: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_needed and self.name != _left_out:
                try:
                    for patch in self.patches(*args):
                        stack.enter_context(patch.applied(self))
                except (AttributeError, ImportError, KeyError) as error:
                    raise versions.lacks(f"{error}, which the repair {self.name} patches") from error
                _in_force.value.append(self)
                stack.callback(_in_force.value.remove, self)
            yield


_in_force = PerThread(list)  # the rows that this thread has applied
_rows: list[Repair] = []
_left_out = ""  # the name of a row, set only by tests/witnesses.py


def repair(
    kind: str, witness: str, since: tuple[int, int] = (0, 0), until: tuple[int, int] = (99, 0), issue: int | None = None
) -> Callable[[Callable[..., Patches]], Repair]:
    """Decorator that makes a row of the table from a function that yields patches."""

    def declare(patches: Callable[..., Patches]) -> Repair:
        _rows.append(Repair(patches, kind, witness, since, until, issue))
        return _rows[-1]

    return declare


def table() -> list[Repair]:
    """All rows, for every release of torch. This imports Dynamo and Inductor."""
    package = importlib.import_module(__package__)
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return sorted(_rows, key=lambda row: row.patches.__module__)


def modules_in(package: str, names: str) -> list[types.ModuleType]:
    """Import modules by their names, which are separated by spaces. A leading dot means the package's parent."""
    return [importlib.import_module(f".{name}", package) for name in names.split()]


@contextmanager
def rows_of(modules: Iterable[types.ModuleType]) -> Iterator[None]:
    """Apply every row of these modules, in order. Of two patches of one function, the later sees a call first."""
    with ExitStack() as stack:
        for module in modules:
            for row in (each for each in _rows if each.patches.__module__ == module.__name__):
                stack.enter_context(row())
        yield


def on_behalf_of_this_thread(task: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a task that another thread will run, so that it sees the patches that this thread does."""
    return _in_force.set_during(task, _in_force.value)


def renamed(owner: Any, *names: str) -> str:
    """The first of these names that `owner` has, for a target that torch has renamed. List the newest first."""
    return next((name for name in names if name in dir(owner)), names[0])


def _spelled(owner: Any, name: Any) -> str:
    return f"table[{name}]" if isinstance(owner, dict) else f"{getattr(owner, '__name__', owner)}.{name}"


@contextmanager
def _clearing(cache: Callable[[], None], change: AbstractContextManager[None]) -> Iterator[None]:
    with undone(cache), change:
        cache()
        yield


class Wrap(NamedTuple):
    """A patch that routes calls of a function to `hook(original, *args, **kwargs)`. Other threads get the original."""

    owner: Any  # a class, a module, or a dict of functions
    name: Any
    hook: Callable[..., Any]
    default: Any = ABSENT  # the original, for a key that the dict need not have
    clear_cache: Callable[[], None] | None = None  # for a function that torch remembers elsewhere

    @property
    def target(self) -> str:
        return _spelled(self.owner, self.name)

    def applied(self, row: Repair) -> AbstractContextManager[None]:
        owner, name, hook = self[:3]
        if isinstance(owner, dict):
            stored = original = owner[name] if self.default is ABSENT else owner.get(name, self.default)
        else:
            homes = (vars(each) for each in getattr(owner, "__mro__", [owner]))  # `getattr` would ask the metaclass too
            if (stored := next((home[name] for home in homes if name in home), ABSENT)) is ABSENT:
                raise AttributeError(self.target)
            original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs) if row in _in_force.value else original(*args, **kwargs)

        is_static = isinstance(owner, type) and isinstance(stored, staticmethod | classmethod)
        change = assigned(owner, name, staticmethod(wrapper) if is_static else wrapper)
        return change if self.clear_cache is None else _clearing(self.clear_cache, change)


class Shadow(NamedTuple):
    """A patch of how one module sees another that it has imported: attributes of `members` come first.

    Other threads see the imported module as it is.
    """

    module: Any
    name: str  # of the imported module
    members: Any

    @property
    def target(self) -> str:
        return _spelled(self.module, self.name)

    def applied(self, row: Repair) -> AbstractContextManager[None]:
        return assigned(self.module, self.name, _Shadowed(getattr(self.module, self.name), self.members, row))


class _Shadowed:
    def __init__(self, *state: Any) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        original, members, row = self._state
        return getattr(members if row in _in_force.value and hasattr(members, name) else original, name)


class Put(NamedTuple):
    """A patch that sets an attribute or a key of a dict, or removes it if the value is `ABSENT`.

    Every thread sees the value, so it must be right for all of them. A function that is there already takes a `Wrap`.
    """

    owner: Any
    name: Any
    value: Any
    clear_cache: Callable[[], None] | None = None

    @property
    def target(self) -> str:
        return _spelled(self.owner, self.name)

    def applied(self, row: Repair) -> AbstractContextManager[None]:
        change = assigned(self.owner, self.name, self.value)
        return change if self.clear_cache is None else _clearing(self.clear_cache, change)


class Setting(NamedTuple):
    """A patch that is one of torch's own settings. From torch 2.12 on, only this thread sees it."""

    config: Any
    name: str
    value: Any

    @property
    def target(self) -> str:
        return _spelled(self.config, self.name)

    def applied(self, row: Repair) -> AbstractContextManager[Any]:
        return self.config.patch({self.name: self.value})  # type: ignore[no-any-return]


class Switch:
    """A hook for a `Wrap` that only matters inside another patch. It calls the original, unless set to another hook."""

    hook: Callable[..., Any] | None = None

    def __call__(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if self.hook is None else self.hook(original, *args, **kwargs)

    def set_to(self, hook: Callable[..., Any]) -> AbstractContextManager[None]:
        return assigned(self, "hook", hook)
