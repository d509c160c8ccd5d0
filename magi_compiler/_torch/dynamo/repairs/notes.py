"""Repairs that note what a trace depends on where Dynamo has no guard for it.

A note travels among Dynamo's guards, so it is dropped with them if the trace starts again. Dynamo's own checker ignores
it. Each has a tag, such as "written", and for most `guards/relations.py` has a method `_on_<tag>` that makes our
guards.
"""

import abc
import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import source as sources
from torch._dynamo import variables
from torch._dynamo.guards import install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import builder as builders
from torch._dynamo.variables import builtin as builtin_variables
from torch._dynamo.variables import functions
from torch._dynamo.variables.functions import BaseUserFunctionVariable

from magi_compiler._torch.dynamo import opcodes
from magi_compiler._torch.dynamo.constants import is_literal
from magi_compiler._torch.dynamo.dispatchers import IDENTITY_TESTS, OnBuiltin, OnInstruction
from magi_compiler._torch.frames import extra_keywords
from magi_compiler._torch.outer_compile import NEEDS_NO_GUARD
from magi_compiler._torch.patches import MISSING_GUARD, Patches, Switch, Wrap, repair

_CALLED = (type, types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)
_ITERATING = {
    "GET_ITER",
    "LIST_EXTEND",
    "UNPACK_SEQUENCE",
    "UNPACK_EX",
    "GET_YIELD_FROM_ITER",
    "FORMAT_VALUE",
    "FORMAT_SIMPLE",
    "CONVERT_VALUE",
}
# Where on the stack an instruction finds the keys that it puts into a dict or set, given its argument.
_KEYS: dict[str, Callable[[int], slice]] = {
    "BUILD_SET": lambda count: slice(-count, None) if count else slice(0),
    "BUILD_MAP": lambda count: slice(-2 * count, None, 2) if count else slice(0),
    "MAP_ADD": lambda _: slice(-2, -1),
    **dict.fromkeys(("SET_ADD", "STORE_SUBSCR"), lambda _: slice(-1, None)),
}
_COMPUTING = ("BINARY_*", "INPLACE_*", "UNARY_*", "FORMAT_*", "CONVERT_*", "BUILD_TUPLE", "COMPARE_OP", "CONTAINS_OP")
_BLIND_TO_ORDER = (len, sorted, bool, isinstance, type, set, frozenset, min, max, any, all, hasattr, getattr, super)
_LOOKING_UP = ("get", "__getitem__", "__contains__", "__getattribute__")
_BLIND_TO_ITEMS = (len, bool, isinstance, type, id, set, frozenset, list, tuple, zip, enumerate, dict)
_PLAIN_FUNCTIONS = (functions.UserFunctionVariable, functions.NestedUserFunctionVariable)
_PASSED_ON = "magi_keywords_passed_on"


def NOTE(builder: Any, guard: Any, **details: Any) -> None:
    """The guard function of a note, which checks nothing. It is named like Dynamo's own kinds of guard."""


def _note(source: Any, what: str, **details: Any) -> None:
    if source is not None and not sources.is_constant_source(source):
        install_guard(source.make_guard(functools.partial(NOTE, what=what, **details)))


def _note_on_the_call(frame: Any, what: str, **details: Any) -> None:
    _note(sources.LocalSource(frame.output.root_tx.f_code.co_varnames[0]), what, **details)


def _callable_read(original: Any, builder: Any, value: Any) -> Any:
    """Note each method, class or untraced function that the code reads, since Dynamo guards too little of them.

    It guards an untraced function by its code alone. It does not guard a method of `Tensor` at all, nor a class in a
    closure, nor the mode of a `no_grad` decorator.
    """
    variable = original(builder, value)
    if isinstance(value, types.MethodType):
        _note(builder.source, "method", value=value)
    elif isinstance(value, _CALLED) and not isinstance(variable, BaseUserFunctionVariable):
        _note(builder.source, "called", value=value)
    return variable


def _met_again(original: Any, source: Any, first: Any) -> Any:
    """Note that two sources lead to one object. Dynamo guards that only if both or neither start at a global."""
    guard = original(source, first)
    if guard is None and first is not None and first != source:
        _note(source, "same", first=first)
    return guard


def shared_cells(function: Any, effects: Any) -> None:
    """Note the closure cells that this function shares with an earlier one, through which alone Dynamo guards them."""
    if (source := function.get_source()) is not None:
        for index, cell in enumerate(function.fn.__closure__ or ()):
            if cell in effects and effects[cell].source and function.fn.__code__.co_freevars[index] != "__class__":
                here = sources.GetItemSource(sources.AttrSource(source, "__closure__"), index)
                _note(here, "same", first=effects[cell].source)


def compiled_in_untraced(variable: Any) -> None:
    """Note a class whose code the backend runs untraced. Later calls need this very class, reading the same values."""
    _note(variable.source, "untraced")


def trusted(source: Any) -> None:
    """Note a function that Dynamo does not guard at all, and that must therefore stay the same object."""
    _note(source, "trusted")


def read_by_key(source: Any) -> None:
    """Note that this dict's items are to be found by key, although their sources give positions."""
    _note(source, "keyed")


def viewed(source: Any) -> None:
    """Note a mapping proxy, behind which a later call must not have a dict that it writes to."""
    _note(source, "viewed")


def _written(original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    """Note a write to an object, which would show through another if a later call passed one object for both."""
    _note(variable.source, "written")
    return original(effects, variable, *args, **kwargs)


def _iterating(frame: Any, instruction: Any) -> None:
    """Note that a container is iterated, since Dynamo does not guard the order of a set."""
    _iterated(frame.stack[-1])


def _comparing(frame: Any, instruction: Any) -> None:
    """Note the operands of a comparison, since Dynamo does not guard objects that are compared by identity."""
    one, other = frame.stack[-2:]
    _compared(one, other, instruction.opname == "CONTAINS_OP")


def _adding_keys(frame: Any, instruction: Any) -> None:
    for key in frame.stack[_KEYS[instruction.opname](instruction.arg)]:
        _note(key.source, "key")


def _compared(one: Any, other: Any, is_membership: bool) -> None:
    if one.source is None or is_literal(one):
        return
    members = getattr(other.realize(), "items", None) if is_membership else [other]
    for member in members if isinstance(members, list | dict) else ():
        variable = member.vt if isinstance(members, dict) else member  # Dynamo wraps the keys of dicts and sets
        if variable.source is not None:
            _note(one.source, "compared", other=variable.source)


def _iterated(variable: Any) -> None:
    if variable.source is not None:
        _note(variable.source, "iterated")


def _call(original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Note a call that may see the order of a set or of keywords, since an untraced callee's loops are not seen."""
    function = function.realize()
    if is_builtin(function) and not any(getattr(function, "fn", None) is each for each in _BLIND_TO_ORDER):
        method, owner = method_name(function), getattr(function, "obj", None)
        for argument in [owner] if method == "pop" and owner is not None and not args else args:
            if method not in _LOOKING_UP:
                _iterated(argument)
        if method in ("add", "setdefault") and args:
            _note(args[0].source, "key")
        if len(kwargs) > 1 and frame.current_instruction.opname == "CALL_FUNCTION_EX":
            _note_on_the_call(frame, "keywords")
    if len(names := _keywords_in_callers_order(frame, kwargs)) < 2:
        return original(frame, function, args, kwargs)
    is_plain = type(function) in _PLAIN_FUNCTIONS and not getattr(function, "is_constant", False)
    is_inlined = is_plain and not function.get_code().co_flags & inspect.CO_GENERATOR  # which runs after this call
    _note_on_the_call(frame, "passed on", code=function.get_code() if is_inlined else None, names=names)
    vars(frame)[_PASSED_ON] = names if is_inlined else frozenset()
    try:
        return original(frame, function, args, kwargs)
    finally:
        del vars(frame)[_PASSED_ON]


def _keywords_in_callers_order(frame: Any, kwargs: Any) -> frozenset[str]:
    """The keywords of this call that came from the compiled function's caller, through nothing but `**kwargs`."""
    if frame.parent is None:
        return frozenset(kwargs)
    if frame.current_instruction.opname != "CALL_FUNCTION_EX":
        return frozenset()
    return extra_keywords(frame.f_code, vars(frame.parent).get(_PASSED_ON, ())).intersection(kwargs)


def is_builtin(function: Any) -> bool:
    """Whether a callee is neither a function or module that Dynamo traces, nor an op."""
    others = BaseUserFunctionVariable, variables.UnspecializedNNModuleVariable, variables.TorchInGraphFunctionVariable
    return not isinstance(function, others)


def method_name(function: Any) -> str | None:
    """The name of the builtin method that a Dynamo variable stands for. Torch's releases keep it in three ways."""
    names = vars(function)
    return names.get("name") or names.get("method_name") or getattr(names.get("descriptor"), "__name__", None)


def _identity_tested(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    result = original(builtin, frame, args, kwargs)
    _compared(args[0], args[1], is_membership=False)
    return result


def _merged(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Note that `one | other` iterates both dicts. Before torch 2.13, Dynamo guards the order of neither."""
    result = original(builtin, frame, args, kwargs)
    for operand in args:
        if isinstance(operand, variables.ConstDictVariable):
            _iterated(operand)
    return result


def _class_tested(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Note an `isinstance` or `issubclass` that a metaclass decides, since Dynamo bakes in the answer."""
    result = original(builtin, frame, args, kwargs)
    if args[1].is_python_constant():
        tested = args[0].python_type() if builtin.fn is isinstance else _constant(args[0])
        for kind in _classes_in(args[1].as_python_constant()):
            if isinstance(tested, type) and kind not in tested.__mro__:
                if type(kind).__instancecheck__ is abc.ABCMeta.__instancecheck__ or builtin.fn is issubclass:
                    _note_on_the_call(frame, "subclass", tested=tested, base=kind)
                else:
                    _note(args[0].source, "instance", base=kind)
    return result


def _constant(variable: Any) -> Any:
    return variable.as_python_constant() if variable.is_python_constant() else None


def _classes_in(spelling: Any) -> list[type]:
    """The classes in an `isinstance` argument whose metaclass has its own `__instancecheck__`."""
    if isinstance(spelling, tuple | types.UnionType):
        parts = spelling if isinstance(spelling, tuple) else spelling.__args__
        return [kind for each in parts for kind in _classes_in(each)]
    kind = getattr(spelling, "__origin__", spelling)
    is_own = isinstance(kind, type) and type(kind).__instancecheck__ is not type.__instancecheck__
    return [kind] if is_own else []


def _constant_call(
    installs: Switch, original: Any, frame: Any, function: Any, name: str, args: Any, kwargs: Any
) -> Any:
    """Note a call of an `assume_constant_result` function, so that our guards call it again and compare the result.

    Dynamo bakes the result in for the life of the process. Its guards on the arguments' addresses are dropped, as the
    repeated call covers them.
    """
    if not isinstance(function, types.FunctionType | types.MethodType):  # an operator on constant tensors
        return original(frame, function, name, args, kwargs)
    if getattr(function, NEEDS_NO_GUARD, False):
        return original(frame, function, name, args, kwargs)
    origins = [each.source for each in (*args, *kwargs.values())]

    def call_and_note(*values: Any, **keywords: Any) -> Any:
        result = function(*values, **keywords)
        arguments = list(zip((*values, *keywords.values()), origins, strict=True))
        _note_on_the_call(
            frame, "constant", function=function, arguments=arguments, keywords=list(keywords), result=result
        )
        return result

    with installs.set_to(lambda *args, **kwargs: None):
        return original(frame, call_and_note, name, args, kwargs)


def _is_numeric(variable: Any) -> bool:
    if isinstance(variable, variables.TupleVariable):
        return all(map(_is_numeric, variable.items))
    return variable.python_type() in (int, float, bool)


def _is_own_sequence(variable: Any) -> bool:
    return type(variable) in (variables.ListVariable, variables.TupleVariable) and variable.source is None


def _is_told_apart(variable: Any) -> bool:
    """Whether guarding only which objects are identical can replace Dynamo's guard on this object's address.

    It can for the kinds of variable whose every read Dynamo guards.
    """
    kinds = (variables.UserDefinedObjectVariable, variables.ListVariable, variables.ConstDictVariable)
    is_value = issubclass(variable.python_type(), enum.Enum | tuple | frozenset | int | float | str | bytes)
    return isinstance(variable, (*kinds, variables.TensorVariable)) and not is_value


class _Addresses:
    """Follows the results of `id` and `hash` through one trace, because Dynamo bakes them in as plain numbers.

    An address that is only compared with another, or is a key of a dict or set that the traced code made, just tells
    objects apart. Its note is "address", and the guards check only which objects are identical. Computing with it is
    noted as "escaped". That, like returning it, ties the compiled code to the very object. "salted" marks a hash, such
    as a string's, that may differ in the next run of Python, so that the compiled code is not stored on disk.
    """

    def __init__(self) -> None:
        self._sources: dict[int, Any] = {}
        self.installs = Switch()  # on `install_guard`

    def taken(self, original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        if builtin.fn is id and len(args) == 1 and args[0].source is not None:
            result = self._unpinned(original, builtin, frame, args[0].realize())
        else:
            result = original(builtin, frame, args, kwargs)
        if builtin.fn is hash and args[0].python_type().__hash__ is not object.__hash__:
            # Inside `__hash__` it only serves a dict or a set. If the code asks for that hash, it is noted there.
            if frame.f_code.co_name != "__hash__" and not _is_numeric(args[0]):
                _note_on_the_call(frame, "salted")
        elif args[0].source is not None and isinstance(result, variables.ConstantVariable):
            self._sources[result.value] = args[0].source
            _note(args[0].source, "address", number=result.value)
        return result

    def _unpinned(self, original: Any, builtin: Any, frame: Any, variable: Any) -> Any:
        """Trace `id` without Dynamo's guard on the address, which would keep traces of `copy.deepcopy` off the disk."""
        guards: list[Any] = []
        with self.installs.set_to(lambda _, *withheld, **__: guards.extend(withheld)):
            result = original(builtin, frame, [variable], {})
        if guards and not (isinstance(result, variables.ConstantVariable) and _is_told_apart(variable)):
            install_guard(*guards)
        return result

    def computed_with(self, frame: Any, step: Any) -> None:
        if self._sources:
            name = opcodes.name_of(step)
            operands = frame.stack[-(step.arg or 1 if name == "BUILD_TUPLE" else 2) :]
            if name in ("BINARY_SUBSCR", "CONTAINS_OP"):
                is_harmless = all(each.source is None for each in operands)
            else:
                is_harmless = name == "COMPARE_OP" and step.argval in ("==", "!=") and len(self._among(operands)) == 2
            self._escape([] if is_harmless else operands)

    def call(self, original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if self._sources and not isinstance(function.realize(), BaseUserFunctionVariable):
            container = getattr(function, "obj", None)  # if it is a method
            is_local = (
                isinstance(container, variables.ConstDictVariable | variables.SetVariable) and not container.source
            )
            self._escape([] if is_local else [*args, *kwargs.values()])
            if not is_local and not any(vars(function.realize()).get("fn") is each for each in _BLIND_TO_ITEMS):
                self._escape([item for each in args if _is_own_sequence(each) for item in each.items])
        return original(frame, function, args, kwargs)

    def _among(self, operands: list[Any]) -> list[Any]:
        numbers = (each.value for each in operands if is_literal(each))
        return [self._sources[number] for number in numbers if type(number) is int and number in self._sources]

    def _escape(self, operands: list[Any]) -> None:
        for source in self._among(operands):
            _note(source, "escaped")


def _id_of_container(original: Any, builtin: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Give a list or a dict its real `id`. Torch 2.12 makes one up, and so bakes in whether two lists are one."""
    if len(args) == 1 and args[0].source and isinstance(args[0], variables.ListVariable | variables.ConstDictVariable):
        return variables.ConstantVariable.create(id(frame.output.resolve_source_value(args[0].source)))
    return original(builtin, frame, args, kwargs)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[method of Tensor]")
def callables() -> Patches:
    yield Wrap(builders.VariableBuilder, "_wrap", _callable_read)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[argument stops being a global dict]")
def objects_met_twice() -> Patches:
    yield Wrap(builders, "make_dupe_guard", _met_again)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[dicts become one]")
def written_objects() -> Patches:
    yield Wrap(SideEffects, "mutation", _written)
    yield Wrap(SideEffects, "store_attr", _written)


@repair(MISSING_GUARD, "test_a_constant_function_is_called_again_at_load")
def constant_functions() -> Patches:
    yield Wrap(functions, "install_guard", installs := Switch())
    yield Wrap(functions, "invoke_and_store_as_constant", functools.partial(_constant_call, installs))


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[order of a set]")
def orders() -> Patches:
    yield OnInstruction(_ITERATING, _iterating)
    yield Wrap(InstructionTranslatorBase, "call_function", _call)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[order through |]", until=(2, 12))
def orders_of_merged_dicts() -> Patches:
    yield OnBuiltin([operator.or_], _merged)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[is, of a global]")
def compared_objects() -> Patches:
    yield OnInstruction(["IS_OP", "COMPARE_OP", "CONTAINS_OP"], _comparing)
    yield OnBuiltin(IDENTITY_TESTS, _identity_tested)


@repair(MISSING_GUARD, "test_two_calls_that_look_alike[keys become one]")
def objects_as_keys() -> Patches:
    yield OnInstruction(_KEYS, _adding_keys)


@repair(MISSING_GUARD, "test_a_class_is_registered_with_an_abstract_base")
def abstract_bases() -> Patches:
    yield OnBuiltin([isinstance, issubclass], _class_tested)


@repair(MISSING_GUARD, "test_objects_whose_ids_were_compared_stay_one_or_two", since=(2, 12), until=(2, 12))
def ids_of_containers() -> Patches:
    yield OnBuiltin([id], _id_of_container)


@repair(MISSING_GUARD, "test_objects_whose_ids_were_compared_stay_one_or_two")
def ids_and_hashes() -> Patches:
    addresses = _Addresses()
    yield Wrap(builtin_variables, "install_guard", addresses.installs)
    yield Wrap(variables.tensor, "install_guard", addresses.installs)
    yield OnBuiltin([id, hash], addresses.taken)
    yield OnInstruction(_COMPUTING, addresses.computed_with)
    yield Wrap(InstructionTranslatorBase, "call_function", addresses.call)
