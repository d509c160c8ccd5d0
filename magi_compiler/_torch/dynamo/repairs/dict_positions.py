"""The position by which Dynamo names a key of a reordered `OrderedDict`, such as hooks after `prepend=True`.

Guards count in the order of insertion. Torch 2.11 counts in the order of iteration, and so names another key than the
one that it traced. This can go with that release.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import builder, nn_module

from magi_compiler._torch import versions
from magi_compiler._torch.patches import wrapped


def _by_insertion(module: ModuleType, mapping: Any, source: Callable[[], Any]) -> AbstractContextManager[None]:
    """Correct the positions that this module of Dynamo's gives to the keys of the mapping."""
    if not issubclass(type(mapping), OrderedDict):
        return nullcontext()
    inserted = {id(key): position for position, key in enumerate(dict.keys(mapping))}
    positions = [inserted[id(key)] for key in OrderedDict.keys(mapping)]

    def key_source(original: Any, base: Any, index: int) -> Any:
        return original(base, positions[index] if base == source() else index)

    return wrapped(module, "ConstDictKeySource", key_source)


def _built(original: Any, maker: Any, value: Any) -> Any:
    with _by_insertion(builder, value, maker.get_source):
        return original(maker, value)


def _hooks_read(original: Any, module: Any, frame: Any, name: str) -> Any:
    with _by_insertion(nn_module, vars(module.value).get(name), lambda: AttrSource(module.source, name)):
        return original(module, frame, name)


def repairs() -> list[tuple[Any, str, Any]]:
    if versions.release() > (2, 11):
        return []
    return [
        (builder.VariableBuilder, "_wrap", _built),
        (nn_module.UnspecializedNNModuleVariable, "var_getattr", _hooks_read),
    ]
