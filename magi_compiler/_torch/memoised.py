"""Calls of a function under `functools.lru_cache`. Dynamo traces the function as if it had no cache.

That is right only if each run gives a like result, which nothing changes afterwards.
"""

import itertools
from typing import Any

from torch._dynamo import source
from torch._dynamo.variables import ConstDictVariable, ListVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.functions import WrapperUserFunctionVariable

from magi_compiler._torch import watch
from magi_compiler._torch.breaks import break_graph

_MUTABLE = (UserDefinedObjectVariable, ConstDictVariable, ListVariable)


def _called(original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    if not hasattr(function.wrapper_obj, "cache_info"):
        return original(function, frame, args, kwargs)
    output = frame.output
    graph, python_draws = output.graph, len(output.random_calls)
    before = len(graph.nodes)
    result = original(function, frame, args, kwargs)
    added = itertools.islice(reversed(graph.nodes), len(graph.nodes) - before)
    seen = [node.meta[watch.OBSERVED] for node in added if watch.OBSERVED in node.meta]
    if len(output.random_calls) > python_draws or any(each.draws for each in seen):
        break_graph("A cached function that draws random numbers", "Python calls it, so that it draws only once.")
    is_new_object = result.source is None and isinstance(result, _MUTABLE)
    if is_new_object and function.source and not (seen or args or kwargs or function.self_args()):
        # A singleton, such as a program's settings. The guards fetch it from the cache on each call.
        return VariableTracker.build(frame, function.wrapper_obj(), source.CallFunctionNoArgsSource(function.source))
    return result


REPAIR = (WrapperUserFunctionVariable, "call_function", _called)
