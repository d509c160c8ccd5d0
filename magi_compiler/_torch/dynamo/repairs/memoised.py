"""Calls of a function under `functools.lru_cache`. Dynamo traces the function as if it had no cache.

That is right if the function has no effect, and its result is immutable and follows from its arguments. Any other
result is taken from the real cache on each call, if the arguments are literals. What is left is a graph break,
unless it is an installed library's and has no effect: einops and diffusers cache such functions of objects.
"""

import ast
import dataclasses
import enum
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dynamo import source
from torch._dynamo.bytecode_transformation import create_call_function_ex
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    PythonModuleVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.functions import WrapperUserFunctionVariable

from magi_compiler._torch import fx, shapes, state, versions
from magi_compiler._torch.break_sites import is_users, prefers_break
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.constants import is_literal
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

_REMEDY = "Python calls it, so that it runs only once."
_LITERALS = (int, float, bool, str, bytes, type(None))
_DATA = (ConstantVariable, SymNodeVariable, TensorVariable, ListVariable, ConstDictVariable)


@dataclasses.dataclass(frozen=True)
class CachedCallSource(source.ChainedSource):
    """What the cached function at `base` returns."""

    arguments: str  # its args and kwargs as a pair, in Python

    @property
    def _name_template(self) -> str:
        args, kwargs = (repr(each).replace("{", "{{").replace("}", "}}") for each in ast.literal_eval(self.arguments))
        return f"{{0}}(*{args}, **{kwargs})"

    def call(self, function: Any) -> Any:
        args, kwargs = ast.literal_eval(self.arguments)
        return function(*args, **kwargs)

    def reconstruct(self, codegen: Any) -> None:
        args, kwargs = ast.literal_eval(self.arguments)
        codegen.add_push_null(lambda: codegen(self.base), call_function_ex=True)
        codegen.append_output(codegen.create_load_const(args))
        codegen(ConstDictVariable({ConstantVariable.create(k): ConstantVariable.create(v) for k, v in kwargs.items()}))
        codegen.extend_output(create_call_function_ex(True, False))


def _key(variable: Any) -> Any:
    """A hashable key for one argument of a cached function, which is valid within one trace."""
    variable = variable.realize()
    if type(variable) is SymNodeVariable:
        return variable.python_type(), variable.sym_num.node.expr
    if type(variable) is TupleVariable:
        return tuple(map(_key, variable.items))
    return repr(variable.value) if is_literal(variable) else variable


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in _LITERALS and repr(value) not in ("nan", "inf", "-inf")


def _literal_arguments(args: Any, kwargs: Any) -> str | None:
    if not all(each.is_python_constant() for each in (*args, *kwargs.values())):
        return None
    values = tuple(each.as_python_constant() for each in args), {k: v.as_python_constant() for k, v in kwargs.items()}
    return repr(values) if _is_literal((*values[0], *values[1].values())) else None


def _leaves(variable: Any) -> list[Any]:
    variable = variable.realize()
    items = variable.items if issubclass(variable.python_type(), tuple) and hasattr(variable, "items") else None
    return [leaf for each in items for leaf in _leaves(each)] if isinstance(items, list) else [variable]


def _is_mutable_object(variable: Any) -> bool:
    kind = variable.python_type()
    is_instance = isinstance(variable, UserDefinedObjectVariable) and not issubclass(kind, enum.Enum)
    return is_instance or kind.__hash__ is None


def _reads_state(pushed: list[Any], given: list[Any]) -> bool:
    """Whether a function loaded data that came from neither its arguments nor a module of torch's or Python's."""
    arguments, modules = {each.source.name for each in given if each.source is not None}, set()
    for variable in (each.unwrap() for each in pushed):
        where, kind = variable.source, type(variable)
        if where is None or where.name in arguments or isinstance(where, source.DefaultsSource):
            continue
        if kind is PythonModuleVariable and versions.is_versioned_file(getattr(variable.value, "__file__", "<frozen ")):
            modules.add(where.name)
        elif issubclass(kind, _DATA) and not (isinstance(where, source.AttrSource) and where.base.name in modules):
            return True
    return False


class _Calls:
    """The calls of cached functions in one trace."""

    def __init__(self) -> None:
        self._entry_state = state.describe_state()
        # The rest lasts for one outermost call.
        self._results: dict[Any, Any] | None = None
        self._pushed: list[Any] = []
        self._given: list[Any] = []
        self._effects = 0

    def pushed(self, original: Any, frame: Any, variable: Any) -> None:
        if self._results is not None and not versions.is_versioned_file(frame.f_code.co_filename):
            self._pushed.append(variable)
        original(frame, variable)

    def changed(self, original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        self._effects += variable.source is not None
        return original(effects, variable, *args, **kwargs)

    def called(self, original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        cache = function.wrapper_obj
        if not hasattr(cache, "cache_info") or cache.cache_info().maxsize == 0:
            return original(function, frame, args, kwargs)
        given = [*function.self_args(), *args, *kwargs.values()]
        key = (cache, frame.output.current_tracer, *kwargs, *map(_key, given))
        with self._watching() if self._results is None else nullcontext(self._results) as results:
            if key not in results:  # without this, a recursion that the cache cuts short would take exponential time
                self._given += [leaf for each in given for leaf in _leaves(each)]
                results[key] = self._call(original, function, frame, args, kwargs)
            return results[key]

    @contextmanager
    def _watching(self) -> Iterator[dict[Any, Any]]:
        self._results = {}
        try:
            yield self._results
        finally:
            self._results, self._pushed, self._given = None, [], []

    def _call(self, original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        output, code = frame.output, getattr(function.wrapper_obj.__wrapped__, "__code__", frame.f_code)
        graph, pushed, effects, random_calls = output.graph, len(self._pushed), self._effects, len(output.random_calls)
        before = len(graph.nodes)
        result = original(function, frame, args, kwargs)
        added = list(itertools.islice(reversed(graph.nodes), len(graph.nodes) - before))
        seen = [node.meta[watch.OBSERVED] for node in added if watch.OBSERVED in node.meta]
        if len(output.random_calls) > random_calls or any(each.random_ops for each in seen):
            break_graph("A cached function that draws random numbers", _REMEDY)
        if versions.is_versioned_file(code.co_filename):
            return result
        made = [each for each in _leaves(result) if each.source is None]
        has_objects = any(map(_is_mutable_object, made))
        if self._effects > effects or writes_to_inputs(seen, output):
            break_graph("A cached function that has a side effect", _REMEDY)
        has_tensors = any(isinstance(each, TensorVariable) for each in made)
        if has_objects or has_tensors or _reads_state(self._pushed[pushed:], self._given):
            if (fetched := self._from_the_cache(function, frame, args, kwargs)) is not None:
                for node in added:
                    node.meta.pop(fx.MUST_RUN, None)
                return fetched
            if is_users(code) and (has_objects or prefers_break(code)):
                break_graph("A cached function whose result may have changed since it was cached", _REMEDY)
        return result

    def _from_the_cache(self, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        """Fetch the result from the real cache on each call, or return None if that is not possible.

        The guards call the function before all else, so it must not depend on a mode that the code has entered.
        """
        arguments = _literal_arguments(args, kwargs)
        if arguments is None or function.source is None or function.self_args():
            return None
        if state.describe_state() != self._entry_state:
            return None
        where = CachedCallSource(function.source, arguments)
        return VariableTracker.build(frame, where.call(function.wrapper_obj), where)


def writes_to_inputs(seen: list[watch.Observed], output: Any) -> bool:
    written = {storage for each in seen for storage in each.written}
    fakes = (each.fake for each in output.tracked_fakes if isinstance(each.fake, torch.Tensor))
    return bool(written) and not written.isdisjoint(map(shapes.storage_id, fakes))


@repair(WRONG_RESULT, "test_a_case[a cached object]")
def cached_functions() -> Patches:
    calls = _Calls()
    yield Wrap(WrapperUserFunctionVariable, "call_function", calls.called)
    yield Wrap(InstructionTranslatorBase, "push", calls.pushed)
    yield Wrap(SideEffects, "mutation", calls.changed)
    yield Wrap(SideEffects, "store_attr", calls.changed)
