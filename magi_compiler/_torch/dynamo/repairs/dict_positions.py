"""The position by which Dynamo names a key of a reordered `OrderedDict`, such as hooks after `prepend=True`.

Guards count in the order of insertion. Torch 2.11 counts in the order of iteration, and so names another key than the
one that it traced.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import builder, nn_module

from magi_compiler._torch.patches import WRONG_RESULT, Patches, Switch, Wrap, repair


def _by_insertion(key_sources: Switch, mapping: Any, source: Callable[[], Any]) -> AbstractContextManager[None]:
    """Correct the positions that Dynamo gives to the keys of the mapping."""
    if not issubclass(type(mapping), OrderedDict):
        return nullcontext()
    inserted = {id(key): position for position, key in enumerate(dict.keys(mapping))}
    positions = [inserted[id(key)] for key in OrderedDict.keys(mapping)]

    def key_source(original: Any, base: Any, index: int) -> Any:
        return original(base, positions[index] if base == source() else index)

    return key_sources.set_to(key_source)


@repair(WRONG_RESULT, "test_tensors_in_a_reordered_dict", until=(2, 11))
def positions_by_insertion() -> Patches:
    key_sources = Switch()

    def built(original: Any, maker: Any, value: Any) -> Any:
        with _by_insertion(key_sources, value, maker.get_source):
            return original(maker, value)

    def hooks_read(original: Any, module: Any, frame: Any, name: str) -> Any:
        with _by_insertion(key_sources, vars(module.value).get(name), lambda: AttrSource(module.source, name)):
            return original(module, frame, name)

    yield Wrap(builder, "ConstDictKeySource", key_sources)
    yield Wrap(nn_module, "ConstDictKeySource", key_sources)
    yield Wrap(builder.VariableBuilder, "_wrap", built)
    yield Wrap(nn_module.UnspecializedNNModuleVariable, "var_getattr", hooks_read)
