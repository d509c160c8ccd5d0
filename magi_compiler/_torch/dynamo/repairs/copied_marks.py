"""Tracing a decorator that stands on top of `torch.compile` or `torch.jit.script`.

Their results have a mark that tells Dynamo to trace the original in their place. `functools.wraps` copies it to the
decorator's wrapper, which Dynamo then skips too.
"""

import inspect
from types import FunctionType, SimpleNamespace
from typing import Any

from torch._dynamo import utils
from torch._dynamo.variables import builder, functions, nn_module, user_defined

from magi_compiler._torch.attributes import INLINE
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Put, Shadow, repair


def _unless_copied(value: Any, name: str) -> Any:
    """The object in which to look a name up: one with no attributes, if the name is a mark that `value` has copied."""
    is_marked = name == INLINE and type(value) is FunctionType and INLINE in vars(value)
    return None if is_marked and vars(value)[name] is getattr(vars(value).get("__wrapped__"), name, None) else value


@repair(WRONG_RESULT, "test_a_decorator_on_top_of_a_compiled_function_is_traced")
def copied_marks() -> Patches:
    def getattr_static(value: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return inspect.getattr_static(_unless_copied(value, name), name, *args, **kwargs)

    for module in (utils, builder, functions, nn_module, user_defined):
        yield Shadow(module, "inspect", SimpleNamespace(getattr_static=getattr_static))
    yield Put(user_defined, "hasattr", lambda value, name: hasattr(_unless_copied(value, name), name))
