"""The globals of an inlined function, which Dynamo may take from another module, or leave unguarded."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo import source
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch import versions
from magi_compiler._torch.dynamo.repairs import notes
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair


@repair(WRONG_RESULT, "test_code_outside_any_module_reads_and_writes_its_own_globals")
def globals_of_each_function(make_scope: Callable[[dict[str, Any]], Any]) -> Patches:
    yield Wrap(
        InliningInstructionTranslator, "get_globals_source_and_value", functools.partial(_own_globals, make_scope, {})
    )


def _own_globals(make_scope: Any, scopes: dict[int, Any], original: Any, frame: Any, name: str) -> Any:
    """Make an inlined function read its own globals.

    Dynamo reads those of the module that `__name__` names. For code run by `exec`, `runpy` or an unregistered
    import, that is another module or none.
    """
    names = frame.f_globals
    module_name = names.get("__name__", "")
    if getattr(sys.modules.get(module_name), "__dict__", None) is names or module_name.startswith("namedtuple_"):
        value, variable, where = original(frame, name)
        if isinstance(where, source.SkipGuardSource):
            where = _in_standard_library(names, name, where)
        return value, variable, where
    scope = scopes.setdefault(id(names), make_scope(names))
    where = source.GlobalSource(frame.output.install_global_by_id("___magi_scope", scope))
    return scope, VariableBuilder(frame, where)(scope), source.AttrSource(where, name)


def _in_standard_library(names: dict[str, Any], name: str, where: Any) -> Any:
    """Guard a standard library global that is a patch or `os.environ`, and note a function. Dynamo guards none."""
    value = names.get(name)
    is_patch = isinstance(value, types.FunctionType) and not versions.is_versioned_file(value.__code__.co_filename)
    if is_patch or value is os.environ:
        return where.base
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        notes.trusted(where.base)
    return where
