"""Guards on the results of functions that are assumed constant.

Dynamo calls such a function while it traces, and compiles in the result. That holds for one process, so the function
is called again whenever the program is linked.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import reference_to
from magi_compiler.guards import steps
from magi_compiler.guards.sources import SourceNodes
from magi_compiler.guards.steps.process import call_key, describe_result
from magi_compiler.guards.tree import GuardNode, GuardTree


class ConstantCall(NamedTuple):
    function: GuardNode
    arguments: list[GuardNode | str]  # an object's node or a literal's source, with the keyword arguments last
    keywords: list[str]
    result: str
    key: str  # tells this call from all others in this process

    def to_step(self, registers: Mapping[GuardNode, int]) -> steps.GuardStep:
        arguments = [each if isinstance(each, str) else registers[each] for each in self.arguments]
        return steps.ConstantResult(arguments, self.keywords, self.result).at(registers[self.function])


def constant_call(sources: SourceNodes, note: dict[str, Any]) -> ConstantCall:
    """Record a call of a function that Dynamo assumed constant, so that loading the cached code can repeat it.

    Raises `Untranslatable` if another process could not repeat the call or compare its result.
    """
    tree, function, result = sources.tree, note["function"], describe_result(note["result"])
    given: Sequence[tuple[Any, Any]] = note["arguments"]
    if result is None:
        raise Untranslatable(f"it returns a {type(note['result']).__qualname__}")
    if isinstance(function, types.MethodType):
        node = tree.load(tree.load(_node_of(tree, function.__self__), "attr", function.__name__), "attr", "__func__")
        given = [(function.__self__, None), *given]
    else:
        node = _node_of(tree, function)
    tree.pin_function(node)
    node.keep()
    arguments = [_argument(sources, value, source) for value, source in given]
    key = call_key(node.value, [value for value, _ in given], note["keywords"])
    return ConstantCall(node, arguments, note["keywords"], result, key)


def _argument(sources: SourceNodes, value: Any, source: Any) -> GuardNode | str:
    if isinstance(value, torch.Tensor):
        raise Untranslatable("it takes a tensor")
    if (literal := try_source(value)) is not None:
        return literal
    node = _node_of(sources.tree, value) if source is None else sources.node(source)
    if node.is_internal or node.value is not value:
        raise Untranslatable(f"no guard leads to its argument, a {type(value).__qualname__}")
    node.keep()
    return node


def _node_of(tree: GuardTree, value: Any) -> GuardNode:
    found = tree.functions.get(id(value)) or next((each for each in tree.nodes() if each.value is value), None)
    if found is None and (reference := reference_to(value)) is not None and reference.kind == "name":
        found = tree.named(*reference.payload.split(":"))
    if found is None or found.is_internal:
        raise Untranslatable(f"no guard leads to a {type(value).__qualname__} that it uses")
    return found
