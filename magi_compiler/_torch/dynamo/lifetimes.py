"""Breaking the graph at code whose meaning depends on when an object is freed, or on the frames outside the trace.

Dynamo frees nothing while it traces, and afterwards builds anew each object that leaves the trace. Python runs the
statement instead. No rule here concerns code that is only passing through, such as a generator that runs to its end.
"""

import contextlib
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._dynamo import variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ExceptionVariable
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable, SysFunctionVariable
from torch._dynamo.variables.iter import IteratorVariable
from torch._dynamo.variables.misc import WeakRefVariable

from magi_compiler._torch.dynamo import unread_variables
from magi_compiler._torch.dynamo.breaks import Stack, break_graph, current_stack
from magi_compiler._torch.dynamo.dispatchers import OnInstruction, afterwards
from magi_compiler._torch.names import name_in
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair
from magi_compiler._torch.versions import is_versioned_file

_LAZY = (IteratorVariable, LocalGeneratorObjectVariable)
_ATTRIBUTES = name_in("torch._dynamo.variables.dicts", "DunderDictVariable", since=(2, 13))
# The instructions that test an exception against the clauses of a `try`. Each jump leads to the next clause.
_MATCHING = ("PUSH_EXC_INFO", "DUP_TOP", "BUILD_TUPLE", "CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH", "POP_JUMP", "NOP")


@contextlib.contextmanager
def respected(accepts_breaks: bool) -> Iterator[None]:
    """Break the graph, during one trace, wherever results depend on objects' lifetimes or on outer frames.

    If breaks are not accepted, iterators and weak references are left alone.
    """
    with _objects_that_outlive(accepts_breaks), _empty_cells(), _deletions(), _current_exceptions(), _finalisers():
        yield


@repair(WRONG_RESULT, "test_a_split_function_does_what_python_does[unfinished_generator]")
def _objects_that_outlive(accepts_breaks: bool) -> Patches:
    rules = _Rules(accepts_breaks)
    yield OnInstruction(["RETURN_VALUE"], rules.returning)
    yield Wrap(InstructionTranslatorBase, "call_function", rules.call)
    yield Wrap(LocalGeneratorObjectVariable, "__init__", rules.new_generator)
    yield Wrap(PyCodegen, "call_reconstruct", rules.reconstruct)


@repair(WRONG_RESULT, "test_an_empty_cell_raises_even_if_its_value_is_unused")
def _empty_cells() -> Patches:
    yield OnInstruction(["LOAD_DEREF"], _reading_cell)


@repair(WRONG_RESULT, "test_deleting_a_variable_twice_raises", since=(2, 15))
def _deletions() -> Patches:
    """Break at `del` of a closure variable or a global. Dynamo does not check that it has a value to delete."""
    yield OnInstruction(["DELETE_DEREF", "DELETE_GLOBAL"], lambda *_: break_graph("It deletes a shared variable"))


@repair(WRONG_RESULT, "test_a_split_function_does_what_python_does[callees_see_the_exception]")
def _current_exceptions() -> Patches:
    yield OnInstruction(["RAISE_VARARGS", "LOAD_ATTR"], _using_current_exception)


@repair(WRONG_RESULT, "test_a_split_function_does_what_python_does[finalisers_run_in_order]")
def _finalisers() -> Patches:
    yield Wrap(variables.UserDefinedClassVariable, "call_function", _class_called)
    yield Wrap(SideEffects, "track_new_user_defined_object", _new_object)


class _Rules:
    """The checks of one trace. A problem that shows only at its end puts the break where the object was made."""

    def __init__(self, accepts_breaks: bool) -> None:
        self._accepts_breaks = accepts_breaks
        self._origins: dict[int, tuple[Any, Stack]] = {}  # by the id of the variable

    def _origin(self, variable: Any) -> Stack | None:
        return self._origins.get(id(variable), (None, None))[1]

    def new_generator(self, original: Any, generator: Any, *args: Any, **kwargs: Any) -> None:
        original(generator, *args, **kwargs)
        self._origins[id(generator)] = generator, current_stack()

    def call(self, original: Any, frame: Any, function: Any, args: Any, kwargs: Any) -> Any:
        callee = function.realize()
        if isinstance(callee, SysFunctionVariable) and not len(frame.exn_vt_stack):
            _refuse_outer_exception(frame)
        elif vars(callee).get("fn") is sys.getrecursionlimit and frame.f_code is not inspect.unwrap.__code__:
            # `inspect.unwrap`, and so `inspect.signature`, reads it only to give up on an endless chain of wrappers.
            break_graph("The recursion limit is read", "The limit is raised while the code is traced.")
        elif vars(callee).get("value") is itertools.groupby and any(issubclass(type(x), _LAZY) for x in args):
            break_graph("An iterator is grouped", "Dynamo would run it to its end at once, and it may have none.")
        elif self._accepts_breaks and _uses_weak_reference(callee) and not is_versioned_file(frame.f_code.co_filename):
            break_graph("A weak reference is used", "Python uses it, so that it sees what has been freed.")
        result = original(frame, function, args, kwargs)
        made = frame.stack[-1]
        if _rebuilt_inexactly(made) and id(made) not in self._origins:
            self._origins[id(made)] = made, current_stack()
        return result

    def returning(self, frame: Any, _: Any) -> None:
        if frame.parent is not None:
            return
        # The entry returns, and so the trace ends. Dynamo would run a returned generator to its end.
        self._refuse_generator(frame.stack[-1])
        for variable, origin in self._origins.values():
            if isinstance(variable, LocalGeneratorObjectVariable) and _awaits_clean_up(variable.inline_tracer, frame):
                why = "Python runs it, so that its `finally` or the end of its `with` runs when it is freed."
                break_graph("A generator is left unfinished", why, origin)
        _refuse_two_views_of_attributes(frame.output.side_effects)
        unread_variables.prune(frame)

    def reconstruct(self, original: Any, codegen: Any, value: Any) -> None:
        self._refuse_generator(value)
        if self._accepts_breaks and (what := _rebuilt_inexactly(value)):
            break_graph(f"{what} outlives the compiled code", "Python makes it.", self._origin(value))
        original(codegen, value)

    def _refuse_generator(self, value: Any) -> None:
        if issubclass(type(value), LocalGeneratorObjectVariable):
            why = "Python makes it, so that it runs only as far as it is asked to."
            break_graph("A generator outlives the compiled code", why, self._origin(value))


def _rebuilt_inexactly(value: Any) -> str | None:
    """Name the value if Dynamo rebuilds it wrongly: an iterator or `__dict__` is copied, a traceback is lost."""
    if issubclass(type(value), IteratorVariable):
        return "An iterator"
    if issubclass(type(value), ExceptionVariable):
        return "An exception"
    return "An object's `__dict__`" if type(value).__name__ == _ATTRIBUTES else None


def _uses_weak_reference(callee: Any) -> bool:
    """Whether the call makes or reads a weak reference. A read of a module, such as a layer's parent, is exempt."""
    if isinstance(callee, WeakRefVariable):
        return not issubclass(callee.referent_vt.python_type(), nn.Module)
    return vars(callee).get("value") is weakref.ref


def _class_called(original: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Break at the call of a class with `__del__`, which would run on the trial instance that Dynamo makes."""
    _refuse_finaliser(kind)
    return original(kind, *args, **kwargs)


def _new_object(original: Any, effects: Any, base: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Break where an object with `__del__` is made without calling its class, as `copy` does."""
    _refuse_finaliser(kind.realize())
    return original(effects, base, kind, *args, **kwargs)


def _refuse_finaliser(kind: Any) -> None:
    if hasattr(vars(kind).get("value"), "__del__"):
        break_graph("An object with `__del__` is made", "Python makes it, so that the method runs when it is freed.")


def _reading_cell(frame: Any, _: Any) -> contextlib.ExitStack:
    """Break at a read of an empty closure cell. Python raises there, but Dynamo goes on unless the value is used."""

    def check() -> None:
        if type(frame.stack[-1]) is variables.DeletedVariable:
            break_graph("A variable is read that has no value")

    return afterwards(check)


def _using_current_exception(frame: Any, instruction: Any) -> contextlib.ExitStack | None:
    is_reraise = instruction.opname == "RAISE_VARARGS" and instruction.arg == 0 and not len(frame.exn_vt_stack)
    if not (is_reraise or instruction.argval == "__context__"):
        return None
    traced = contextlib.ExitStack()  # only afterwards is this instruction the trace's position, and it may raise
    traced.callback(_refuse_outer_exception, frame)
    return traced


def _refuse_outer_exception(frame: Any) -> None:
    """Break where the current exception is used. The trace knows nothing of a handler that it may be running in.

    contextlib is exempt: `ExitStack` reads the current exception only to chain those that leave it.
    """
    if frame.f_globals is not vars(contextlib):
        break_graph("The exception that is being handled is used", "Only Python knows of a handler around this code.")


def _awaits_clean_up(generator: Any, root: Any) -> bool:
    """Whether the frame of a generator is suspended, and closing it would run code."""
    instruction = generator.current_instruction
    if generator.output is not root.output or not instruction.opname.startswith("YIELD"):
        return False
    handlers = [block.target for block in generator.block_stack] if sys.version_info < (3, 11) else []
    while (entry := getattr(instruction, "exn_tab_entry", None)) is not None:
        if (instruction := entry.target).opname == "PUSH_EXC_INFO":  # the other handlers are Python's own
            handlers.append(instruction)
    return not all(_lets_exit_through(generator, handler) for handler in handlers)


def _lets_exit_through(frame: Any, handler: Any) -> bool:
    """Whether a handler has nothing but `except` clauses for kinds of `Exception`, as in `Sequence.__iter__`."""
    index = frame.indexof[handler]
    while (instruction := frame.instructions[index]).opname != "RERAISE":
        if instruction.opname == "LOAD_GLOBAL":
            kind = frame.f_globals.get(instruction.argval, frame.f_builtins.get(instruction.argval))
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                return False
        elif not instruction.opname.startswith(_MATCHING):
            return False
        index = index + 1 if instruction.target is None else frame.indexof[instruction.target]
    return True


def _refuse_two_views_of_attributes(effects: Any) -> None:
    """Break if an object is changed and its `__dict__` is used separately. Dynamo takes the two to be unrelated."""
    known = effects.id_to_variable
    dicts = {
        key: each
        for key, each in known.items()
        if type(each) is variables.ConstDictVariable and getattr(each.source, "member", None) != "__dict__"
    }
    for value in effects.keepalive if dicts else ():
        if id(value) in known and type(value).__dictoffset__ and not isinstance(value, type | types.ModuleType):
            members = dicts.get(id(object.__getattribute__(value, "__dict__")))
            if members is not None and (effects.is_modified(members) or effects.is_modified(known[id(value)])):
                break_graph("An object is changed, and used both as itself and through its `__dict__`")
