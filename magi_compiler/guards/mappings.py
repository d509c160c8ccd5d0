"""Guards on the keys of a dict: on one that the code looked up, or on all of them if it saw the whole dict."""

import enum
from typing import Any

from magi_compiler._torch.dynamo.guards import Untranslatable
from magi_compiler._torch.dynamo.repairs.containers import has_simple_keys, is_simple_key
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import reference_to
from magi_compiler.guards import steps
from magi_compiler.guards.steps.values import stored_keys
from magi_compiler.guards.tree import GuardNode, GuardTree


class HashedKey(GuardNode):
    """The guard node of a dict key that Dynamo guards only because it hashed it. No check is made on it.

    The key need not be in the dict on later calls.
    """

    def __init__(self, key: Any) -> None:
        super().__init__(key, "a key", is_internal=True)


def load_by_key(tree: GuardTree, mapping: GuardNode, kind: str, position: int) -> GuardNode:
    """Return the guard node for a dict key ("key_at") or value ("value_at") that Dynamo addressed by position.

    The value is looked up by its key where possible, so that the guard still holds if the dict's order changes.
    """
    key = list(dict.keys(mapping.value))[position]
    if kind == "key_at":
        return HashedKey(key)
    if mapping.is_internal:
        return tree.load(mapping, kind, position)
    if try_source(key) is not None:
        return tree.load(mapping, "dict_item", key)
    if (name := _name_of(tree, key)) is not None:
        return tree.load(mapping, "named_item", name)
    tree.pin(tree.load(mapping, "key_at", position))
    return tree.load(mapping, kind, position)


def _name_of(tree: GuardTree, key: Any) -> str | None:
    """Return the import path of a dict key that is no literal, and guard that path. None if it has none."""
    if (reference := reference_to(key)) is None:
        return None
    module, _, path = reference.payload.partition(":")
    try:
        tree.pin(tree.named(module, path))
    except Untranslatable:
        return None
    return str(reference.payload)


def key_node(tree: GuardTree, key: Any) -> GuardNode:
    """Return the guard node of a dict key that is a class, an enum member or a module-level function."""
    if isinstance(key, type):
        return tree.class_node(key)
    if isinstance(key, enum.Enum):
        node = tree.load(tree.class_node(type(key)), "attr", key.name)
    else:
        node = tree.named(key.__module__, key.__qualname__)
    tree.pin(node)
    return node


def is_named_key(key: Any) -> bool:
    """Whether the key is a class, an enum member or a module's function, and so is found by name and not by value."""
    return is_simple_key(key) and try_source(key) is None


def guard_simple_keys(tree: GuardTree, mapping: GuardNode, is_ordered: bool = True) -> bool:
    """Guard all of a mapping's keys. Returns False, and adds nothing, unless each is a literal or has a name."""
    keys = stored_keys(mapping.value)
    if (source := try_source(keys)) is not None:
        mapping.check(steps.Keys(source, is_ordered))
        return True
    if not has_simple_keys(mapping.value):
        return False
    mapping.check(steps.Length(len(keys)))
    for position in range(len(keys)):
        key = tree.load(mapping, "key_at", position)
        if (source := try_source(key.value)) is None:
            tree.pin(key)
        else:
            key.check(steps.Equals(source))
    return True
