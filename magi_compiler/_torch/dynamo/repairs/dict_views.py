"""Graph breaks at a caller's view of a dict. Dynamo copies the view's items, and so misses changes to the dict."""

import gc
import types
from collections import OrderedDict
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.repairs import notes
from magi_compiler._torch.dynamo.repairs.container_writes import plain_container
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

# Dynamo itself breaks at the others.
_COPIED_VIEWS: tuple[type, ...] = (type({}.keys()), type(OrderedDict().values()))


def _viewed(value: Any) -> Any:
    return gc.get_referents(value)[0] if type(value) is types.MappingProxyType else value


class _Proxies:
    """Lets a mapping proxy be traced, as classes and signatures need, unless the call writes to the dict behind it."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[Any, Any]] = {}  # each variable and its value, by the variable's id
        self._written: dict[int, Any] = {}  # the values, by their id
        self._sources: dict[Any, Any] = {}  # the dict behind each proxy, by the proxy's source

    def built(self, original: Any, builder: Any, value: Any) -> Any:
        is_proxy = type(value) is types.MappingProxyType
        if issubclass(type(value), _COPIED_VIEWS) or (is_proxy and not issubclass(type(_viewed(value)), dict)):
            break_graph("It uses a view of a dict that was made earlier", "Python reads it.")
        if is_proxy:
            self._sources[builder.source] = _viewed(value)
            self._check()
        variable = original(builder, value)
        self._values.update({id(each): (each, value) for each in (variable, plain_container(variable))})
        return variable

    def written(self, original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if id(variable) in self._values and id(value := self._values[id(variable)][1]) not in self._written:
            self._written[id(value)] = value
            self._check()
        return original(effects, variable, *args, **kwargs)

    def _check(self) -> None:
        for source, mapping in self._sources.items():
            for value in self._written.values():
                if value is mapping or (type(value).__dictoffset__ and _viewed(vars(value)) is mapping):
                    break_graph("It writes to a dict, and reads it through a mapping proxy")
                if issubclass(type(value), dict):
                    notes.viewed(source)


@repair(WRONG_RESULT, "test_a_case[a kept view of keys]")
def kept_views() -> Patches:
    proxies = _Proxies()
    yield Wrap(VariableBuilder, "_wrap", proxies.built)
    yield Wrap(SideEffects, "mutation", proxies.written)
    yield Wrap(SideEffects, "store_attr", proxies.written)
