"""Trimming the result of a region: a run of statements between graph breaks (`frontend/breaks/regions.py`).

A region also returns the variables that nothing reads again, so that they keep their values alive, as in Python. That
can be noticed only for an object that Python has: one that was there before the region, or that leaves it in some other
way. The rest need not be computed or kept at all.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import source, variables
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.misc import CellVariable, WeakRefVariable

from magi_compiler._torch.frames import REGION

# These hold nothing whose lifetime matters. The source of the last is that of its referent.
_NOT_KEPT = (
    variables.ConstantVariable,
    variables.SymNodeVariable,
    variables.PythonModuleVariable,
    variables.UserDefinedClassVariable,
    variables.BuiltinVariable,
    variables.TorchInGraphFunctionVariable,
    variables.DeletedVariable,
    WeakRefVariable,
)


def prune(entry: Any) -> None:
    """Drop from a region's result the values that nothing reads again, except objects that Python already has."""
    function, effects = entry.f_locals[entry.f_code.co_varnames[0]], entry.output.side_effects
    if type(function) is not types.FunctionType or function.__code__.co_name != REGION:
        return
    *needed, unread = entry.stack[-1].items
    written = [each for each in effects.id_to_variable.values() if _was_there(each) and effects.is_modified(each)]
    roots = [needed, *(_members(each, effects) for each in written)]
    leaving = {id(each): each for each in _reachable(roots, effects, _was_there, set())}
    known = (*leaving.values(), *entry.output.input_source_to_var.values())
    tensors = {id(example): each for each in known if (example := _example(each)) is not None}

    def is_in_python(value: Any) -> bool:
        return (_was_there(value) or id(value) in leaving) and type(value) is not CellVariable

    def pruned(value: Any) -> Any:
        if issubclass(type(value), variables.ConstantVariable):
            return value
        found = _reachable(value, effects, lambda each: _was_there(each) or is_in_python(each), set())
        kept = list(filter(is_in_python, (each if is_in_python(each) else _owner(each, tensors) for each in found)))
        return kept[0] if len(kept) == 1 else variables.TupleVariable(kept)

    entry.stack[-1] = variables.TupleVariable([*needed, variables.TupleVariable(list(map(pruned, unread.items)))])


def _example(value: Any) -> Any:
    is_tensor = issubclass(type(value), variables.TensorVariable)
    return value.as_proxy().node.meta.get("example_value") if is_tensor else None


def _owner(value: Any, tensors: dict[int, Any]) -> Any:
    """The tensor in `tensors` that the value is, as after `x += 1`, or is a view of. Otherwise the value itself."""
    if (example := _example(value)) is None:
        return value
    return tensors.get(id(example), tensors.get(id(example._base), value))


def _was_there(value: Any) -> bool:
    """Whether the value existed before the trace. A generator never counts, though it has its function's source."""
    where = None if issubclass(type(value), LocalGeneratorObjectVariable) else value.source
    return where is not None and (source.is_from_local_source(where) or source.is_from_global_source(where))


def _reachable(value: Any, effects: Any, stops_at: Callable[[Any], bool], seen: set[int]) -> Iterator[Any]:
    """The variables in a value, or in a list or a dict of them, and all that those hold."""
    members: Any = ()
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
    elif issubclass(type(value), VariableTracker):
        if id(value := value.unwrap()) not in seen and not issubclass(type(value), _NOT_KEPT):
            seen.add(id(value))
            yield value
            members = () if stops_at(value) else _members(value, effects)
    for each in members:
        yield from _reachable(each, effects, stops_at, seen)


def _members(value: Any, effects: Any) -> list[Any]:
    if issubclass(type(value), LocalGeneratorObjectVariable):
        frame = value.inline_tracer
        has_ended = frame.current_instruction.opname in ("RETURN_VALUE", "RETURN_CONST", "RERAISE")
        return [] if has_ended else [frame.symbolic_locals, frame.stack]
    fields = [member for name, member in vars(value).items() if name not in value._nonvar_fields]
    return [*fields, *effects.store_attr_mutations.get(value, {}).values()]
