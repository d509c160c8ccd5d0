"""How each kind of Dynamo's guards becomes checks on the guard tree."""

import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from magi_compiler._torch import attributes, state
from magi_compiler._torch.dynamo import guards as dynamo_guards
from magi_compiler._torch.dynamo.capturing import Capture
from magi_compiler._torch.dynamo.guards import Guard, Untranslatable
from magi_compiler.fingerprint.contents import contents
from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.fingerprint.references import reference_to
from magi_compiler.guards import steps
from magi_compiler.guards.constant_calls import ConstantCall
from magi_compiler.guards.mappings import guard_simple_keys, is_named_key, key_node
from magi_compiler.guards.relations import Relations
from magi_compiler.guards.sources import SourceNodes
from magi_compiler.guards.steps.tensors import describe_tensor
from magi_compiler.guards.tree import GuardNode, GuardTree
from magi_compiler.integrations import torchao


@dataclass
class Translation:
    """The state of translating one trace's Dynamo guards into our guard tree. The rules here fill it in."""

    capture: Capture
    tree: GuardTree
    sources: SourceNodes
    relations: Relations
    streamed: Mapping[int, str]  # the device of each offloaded weight, by its id
    keywords: GuardNode | None  # the target's `**kwargs`, if the traced code cannot tell in which order they came
    tensors: dict[int, GuardNode] = field(default_factory=dict)  # the first node of each, by its id
    constant_calls: dict[str, ConstantCall] = field(default_factory=dict)  # by their keys
    untranslated: list[str] = field(default_factory=list)  # the guards that only Dynamo can check


def apply_rule(translation: Translation, guard: Guard) -> None:
    """Add the checks for one of Dynamo's guards. Raises `Untranslatable` if no steps are equivalent to it.

    `_torch/dynamo/guards.py` says which of Dynamo's kinds of guard have each meaning.
    """
    tree, find, options = translation.tree, translation.sources.node, guard.options
    if guard.meaning in ("torch state", "shapes"):  # these have steps of their own, outside the tree
        return
    if guard.meaning == "saved tensor hooks":
        if dynamo_guards.bakes_in_saved_tensor_hooks():
            raise Untranslatable("the hooks are compiled in")
        return
    if guard.meaning == "constant" and dynamo_guards.lists_inner_tensors(guard.source):
        if _guard_inner_names(tree, find(guard.source.base)):
            return
    node = find(guard.source)
    match guard.meaning:
        case "same object":
            translation.relations.same_object(node, find(options["source_b"]))
        case _ if node.is_internal:
            pass
        case "identity":
            tree.pin(node)
        case "type":
            tree.type_of(node)
        case "function":
            tree.pin_function(node)
        case "constant":
            guard_constant(tree, node)
        case "contents":
            _contents(tree, node)
        case "not none":
            node.check(steps.NotNone())
        case "length":
            guard_length(tree, node)
        case "keys":
            _keys(tree, node, is_ordered=node is not translation.keywords)
        case "contains" | "lacks":
            _contains(translation, node, options["key"], expected=guard.meaning == "contains")
        case "open key":
            tree.type_of(node)
            tree.type_of(table := find(options["table"]))
            translation.relations.has_member(table, node, options["is_present"])
        case "has attribute":
            node.check(steps.HasAttr(options["attr"], hasattr(node.value, options["attr"])))
        case "absent from dict":
            members = tree.load(node, "attr" if isinstance(node.value, type) else "generic_attr", "__dict__")
            members.check(steps.Contains(repr(options["attr"]), False))
            if options["attr"] == "forward":  # the module was called
                members.check(steps.Contains(repr(attributes.INNER_CALL), attributes.INNER_CALL in members.value))
        case "tensor":
            _tensor(translation, node, guard)
        case "subclass metadata":
            _subclass_metadata(tree, node)
        case _:
            raise Untranslatable("a kind of guard that cannot be stored")


def guard_constant(tree: GuardTree, node: GuardNode) -> None:
    value = node.value
    if (source := try_source(value)) is not None:
        node.check(steps.Equals(source))
    elif type(value) in (tuple, list):
        guard_length(tree, node)
        for index in range(len(value)):
            guard_constant(tree, tree.load(node, "item", index))
    elif type(value).__module__ == "numpy" and hasattr(value, "item"):
        tree.type_of(node)
        guard_constant(tree, tree.load(tree.load(node, "attr", "item"), "call"))
    elif (
        type(value).__eq__ is object.__eq__ or isinstance(value, types.CodeType) or hasattr(type(value), "__members__")
    ):
        tree.pin(node)
    else:
        _contents(tree, node)


def _contents(tree: GuardTree, node: GuardNode) -> None:
    if (text := contents(node.value)) is None:
        raise Untranslatable(f"a {type(node.value).__qualname__} is not a plain value")
    tree.type_of(node)
    node.check(steps.Contents(text))


def _subclass_metadata(tree: GuardTree, node: GuardNode) -> None:
    if (description := torchao.described_by(node.value)) is None:
        _contents(tree, tree.load(node, "subclass_metadata"))
        return
    for name in description.metadata:  # a model has hundreds of these tensors, and flattening one runs Python
        if name not in ("dtype", "shape"):  # the tensor's own guard covers these
            _guard_fields(tree, tree.load(node, "attr", name))


def _guard_fields(tree: GuardTree, node: GuardNode) -> None:
    """Guard a value field by field, down to single values, which then pass by a quick identity test."""
    if type(node.value) in (list, tuple):
        guard_length(tree, node)
        for index in range(len(node.value)):
            _guard_fields(tree, tree.load(node, "item", index))
    elif (fields := torchao.fields_of(node.value)) is not None:
        tree.type_of(node)
        for name in fields:
            _guard_fields(tree, tree.load(node, "attr", name))
    else:
        guard_constant(tree, node)


def _guard_inner_names(tree: GuardTree, tensor: GuardNode) -> bool:
    """Guard which inner tensors a torchao tensor has, without flattening it. Returns False for any other tensor."""
    if (description := torchao.described_by(tensor.value)) is None:
        return False
    for name in description.optional_tensors:
        if (inner := tree.load(tensor, "attr", name)).value is None:
            guard_constant(tree, inner)
    return True


def guard_length(tree: GuardTree, node: GuardNode) -> None:
    if not isinstance(node.value, dict):
        tree.type_of(node)
    node.check(steps.Length(len(node.value)))


def _keys(tree: GuardTree, node: GuardNode, is_ordered: bool) -> None:
    mapping = node.value
    if dynamo_guards.is_node_registry(mapping):
        raise Untranslatable("the pytree registry differs between processes")
    if guard_simple_keys(tree, node, is_ordered):
        return
    if not isinstance(mapping, dict):
        raise Untranslatable("its keys are not plain values")
    guard_length(tree, node)
    for index in range(len(mapping)):
        guard_constant(tree, tree.load(node, "key_at", index))


def _contains(translation: Translation, node: GuardNode, key: Any, expected: bool) -> None:
    if (source := try_source(key)) is not None:
        node.check(steps.Contains(source, expected))
    elif is_named_key(key) and isinstance(node.value, set | frozenset | dict):
        translation.relations.has_member(node, key_node(translation.tree, key), expected)
    else:
        raise Untranslatable("its key is not a plain value")


def _tensor(translation: Translation, node: GuardNode, guard: Guard) -> None:
    if not isinstance(node.value, torch.Tensor) or node.value.layout is not torch.strided:
        raise Untranslatable("not a dense tensor")
    first = translation.tensors.setdefault(id(node.value), node)
    if first is not node:
        translation.relations.same_object(first, node)
    else:
        layout = dynamo_guards.tensor_layout(translation.capture, guard.source)
        node.check(describe_tensor(node.value, *layout, translation.streamed.get(id(node.value))))
        if state.has_own_dispatch(kind := type(node.value)) and not is_versioned_module(kind.__module__):
            _subclass(translation.tree, node)


def _subclass(tree: GuardTree, tensor: GuardNode) -> None:
    """Guard a tensor subclass's `__torch_dispatch__`, since its code is traced into the compiled graph."""
    kind = tree.type_of(tensor)
    handler = tree.load(kind, "attr", attributes.TORCH_DISPATCH)
    is_method = isinstance(handler.value, types.MethodType)
    tree.pin_function(tree.load(handler, "attr", "__func__") if is_method else handler)
    if reference_to(kind.value) is None:
        tree.pin_address(kind)
