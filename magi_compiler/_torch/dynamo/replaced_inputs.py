"""Finding the tensors that a traced call stores in place of one of its inputs, as in `self.keys = cat(...)`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import variables

from magi_compiler._torch.dynamo.dispatchers import OnInstruction
from magi_compiler._torch.dynamo.guards import is_plain_path
from magi_compiler._torch.patches import HOOK, Patches, repair

REPLACES = "magi_replaces"  # in a node's meta: the placeholder whose attribute or item it is stored in


@repair(HOOK, "test_lists_dicts_and_buffers_hold_caches_too")
def noted() -> Patches:
    """Mark with `REPLACES` each node that is stored over an input. The call may still keep that input elsewhere."""
    yield OnInstruction(["RETURN_VALUE"], _returning)


def _returning(frame: Any, _: Any) -> None:
    if frame.parent is not None:
        return
    arguments = {node: node.meta["grapharg"] for node in frame.output.graph.find_nodes(op="placeholder")}
    inputs = {id(each.example): node for node, each in arguments.items() if type(each.example) is torch.Tensor}
    for old, new in _stores(frame.output.side_effects):
        if id(old) in inputs and type(new) is variables.TensorVariable:
            if is_plain_path(arguments[inputs[id(old)]].source):  # so that the guards can gather it
                new.as_proxy().node.meta[REPLACES] = inputs[id(old)]


def _stores(effects: Any) -> Iterator[tuple[Any, Any]]:
    """Each real value in a changed object, list or dict, with the variable that is in its place after the call."""
    for holder in effects.keepalive:
        if (variable := effects.id_to_variable.get(id(holder))) is None:
            continue
        if type(holder) in (list, dict) and effects.is_modified(variable):
            items = vars(variable)["items"]  # reading the attribute would guard a list's length
            pair = (holder, items) if type(holder) is list else (holder.values(), items.values())
            yield from zip(*pair, strict=False)
        elif (stored := effects.store_attr_mutations.get(variable)) and type(holder).__dictoffset__:
            members = object.__getattribute__(holder, "__dict__")
            yield from ((members.get(name), new) for name, new in stored.items())
