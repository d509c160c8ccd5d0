"""Python values that a custom op's kernel shares with the traced code, such as a context that the model sets for it.

The op runs inside the graph, whereas the traced code's reads happen before the graph runs and its writes afterwards.
Neither would see the other's change in time, so the op's call is a graph break.
"""

import re
from typing import Any

from torch._dynamo import utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch.fx import Node

from magi_compiler._torch import library
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.breaks import Stack, break_graph, current_stack
from magi_compiler._torch.named_state import CONTAINERS, NamedState
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair


class _SharedValues:
    def __init__(self) -> None:
        self._ops: dict[str, tuple[NamedState, Stack]] = {}  # each with its first call, by the op's name
        self._changes: list[tuple[Any, str | None, Node]] = []  # the variable, its attribute, and the last node then

    def changed(self, original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if variable.source is not None:
            self._changes.append((variable, args[0] if args else None, effects.output_graph_weakref().graph._root.prev))
        return original(effects, variable, *args, **kwargs)

    def ran(self, original: Any, output: Any, node: Node, *args: Any) -> Any:
        result = original(output, node, *args)
        for name in _users_ops(node):
            if name not in self._ops:
                kernels, packages = library.python_kernels(name)
                self._ops[name] = NamedState(kernels, packages), current_stack()
        return result

    def ended(self, original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        """Break if an op shares a value with traced code. Checked last, as a reused layer's ops are copied, not run."""
        effects = output.side_effects
        tracked = [(each, effects.id_to_variable.get(id(each))) for each in effects.keepalive] if self._ops else []
        for name, (state, stack) in self._ops.items():
            for value, variable in tracked:
                if variable is not None and variable.source is not None:
                    if self._is_set_for(name, state, value, variable) or _is_set_by(state, value, variable, output):
                        cause = f"The op {name} shares a Python value with the code around it"
                        break_graph(cause, "Python calls it, so that each sees the other's changes.", stack)
        return original(output, *args, **kwargs)

    def _is_set_for(self, op: str, state: NamedState, value: Any, variable: Any) -> bool:
        """Whether the traced code changes what the op reads, and calls the op afterwards."""
        if not _is_reached(state, value):
            return False
        for changed, attribute, last in self._changes:
            is_same = changed is variable or any(changed is each for each in vars(variable).values())
            if is_same and (attribute in (None, "cell_contents") or attribute in state.mentioned):
                if _may_be_called_after(op, last):
                    return True
        return False


def _users_ops(node: Node) -> list[str]:
    ops = getattr(node.meta.get(watch.OBSERVED), "ops", ())
    return [library.qualified_name(op) for op in ops if library.is_users_op(op)]


def _may_be_called_after(op: str, node: Node) -> bool:
    """Whether a later node may call the op. One that is given a subgraph, such as a checkpoint, may call any."""
    while (node := node.next).op != "root":
        if node.op == "get_attr" or op in _users_ops(node):
            return True
    return False


def _owners(value: Any) -> set[int]:
    return {id(value), id(getattr(value, "__dict__", value))}


def _is_reached(state: NamedState, value: Any) -> bool:
    return id(value) in state.objects or not _owners(value).isdisjoint(id(place.owner) for place in state.places)


def _is_set_by(state: NamedState, value: Any, variable: Any, output: Any) -> bool:
    """Whether the op changes what the traced code uses."""
    if state.is_filled(value):
        return True
    owners = set() if issubclass(type(value), CONTAINERS) else _owners(value)
    for place in (each for each in state.places if id(each.owner) in owners and state.is_written(each)):
        path = re.compile(rf"{re.escape(variable.source.name)}(\.__dict__)?(\.|\[')({place.name}|cell_contents)\b")
        if any(path.match(guard.name) for guard in output.guards):
            return True
    return False


@repair(WRONG_RESULT, "test_an_op_and_the_code_around_it_see_each_others_changes")
def values_shared_with_ops() -> Patches:
    shared = _SharedValues()
    yield Wrap(SideEffects, "mutation", shared.changed)
    yield Wrap(SideEffects, "store_attr", shared.changed)
    yield Wrap(utils, "run_node", shared.ran)
    yield Wrap(OutputGraph, "compile_subgraph", shared.ended)
