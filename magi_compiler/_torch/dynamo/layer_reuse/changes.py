"""Changes that the traced code makes to the caller's objects. Dynamo keeps them pending until the graph has run."""

from collections.abc import Iterable
from typing import Any

from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from magi_compiler._torch.dynamo.layer_reuse.structures import are_equal, is_constant, known


class Attributes:
    """The attributes that traced code has set, with their earlier values. A layer's trace needs those restored."""

    def __init__(self, effects: Any) -> None:
        self._effects = effects
        self._before: dict[tuple[Any, str], Any] = {}

    def add(self, owner: Any, name: str | None) -> bool:
        """Note an attribute's value before it is set. Returns False unless it is an attribute of a plain object."""
        if name is None or type(owner) is not UserDefinedObjectVariable or owner.source is None:
            return False
        self._before.setdefault((owner, name), self._value(owner, name))
        return True

    def are_restored(self) -> bool:
        return all(are_equal(before, self._value(*key)) for key, before in self._before.items())

    def has_owner_among(self, variables: Iterable[Any]) -> bool:
        owners = {id(owner) for owner, _ in self._before}
        return bool(owners) and any(id(known(each)) in owners for each in variables)

    def _value(self, owner: Any, name: str) -> Any:
        if not self._effects.has_pending_mutation_of_attr(owner, name):
            return getattr(owner.value, "__dict__", {}).get(name, object())
        pending = known(self._effects.store_attr_mutations[owner][name])
        return pending.value if is_constant(pending) else pending


def is_callers(variable: Any) -> bool:
    """Whether a variable of Dynamo's stands for an object that existed before the trace began."""
    is_existing = isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)
    return is_existing or variable.source is not None


def reachable(variables: Any) -> dict[int, Any]:
    """Collect the variables and all that they hold, by their ids. Lazy ones stay lazy."""
    found: dict[int, Any] = {}
    visited: dict[int, Any] = {}

    def add(variable: Any) -> None:
        found[id(variable)] = variable
        if keys := _keys(variable):
            VariableTracker.visit(add, keys, visited)

    VariableTracker.visit(add, variables, visited)
    return found


def _keys(variable: Any) -> list[Any]:
    """The keys of a dict's or a set's variable, which Dynamo's own walk leaves out."""
    items = vars(variable).get("items")
    return [key.vt for key in items if hasattr(key, "vt")] if isinstance(items, dict) else []


def stored_in_callers_objects(effects: Any) -> dict[int, Any]:
    """The variables that code can reach through the changes so far to the caller's objects, cells and globals."""
    changed = [each for each in effects.id_to_variable.values() if is_callers(each) and effects.is_modified(each)]
    contents = [vars(each)[name] for each in changed for name in vars(each).keys() - each._nonvar_fields]
    found = reachable([*contents, *map(_keys, changed)])
    while changed:
        held = reachable([effects.store_attr_mutations.get(each, {}) for each in changed])
        changed = [each for key, each in held.items() if key not in found and each in effects.store_attr_mutations]
        found.update(held)
    return found


def other_effects(output: Any) -> list[int]:
    """The lengths of the lists in which Dynamo keeps what is neither a node nor a change to an object."""
    effects = output.side_effects
    kept = (output.random_calls, output.nn_modules, output.backward_state, output.register_finalizer_fns)
    more = (output.pregraph_bytecode, output.root_tx.debug_locals, effects.tensor_hooks, effects.save_for_backward)
    return [*map(len, kept), *map(len, more)]
