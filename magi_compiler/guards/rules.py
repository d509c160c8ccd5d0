"""How each kind of Dynamo's guards becomes checks on the guard tree. `RULES`, at the end, lists them."""

import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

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
from magi_compiler.integrations import torchao_tensors


@dataclass
class Translation:
    """The guards of one trace, as a tree. `translate` returns one, which the rules here have filled in."""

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
    """Add the checks for one of Dynamo's guards. Raises `Untranslatable` if no steps are equivalent to it."""
    if guard.meaning in ("torch state", "shapes"):  # these have steps of their own, outside the tree
        return
    if guard.meaning == "saved tensor hooks":
        if dynamo_guards.bakes_in_saved_tensor_hooks():
            raise Untranslatable("the hooks are compiled in")
        return
    if guard.meaning == "constant" and dynamo_guards.lists_inner_tensors(guard.source):
        if _guard_inner_names(translation, translation.sources.node(guard.source.base)):
            return
    node = translation.sources.node(guard.source)
    if guard.meaning == "same object":
        translation.relations.same_object(node, translation.sources.node(guard.options["source_b"]))
    elif node.is_internal:
        return
    elif guard.meaning in RULES:
        RULES[guard.meaning](translation, node, guard)
    else:
        raise Untranslatable("a kind of guard that cannot be stored")


def _identity(translation: Translation, node: GuardNode, guard: Guard) -> None:
    translation.tree.pin(node)


def _type(translation: Translation, node: GuardNode, guard: Guard) -> None:
    translation.tree.type_of(node)


def _function(translation: Translation, node: GuardNode, guard: Guard) -> None:
    translation.tree.pin_function(node)


def guard_constant(translation: Translation, node: GuardNode, guard: Guard | None = None) -> None:
    value = node.value
    if (source := try_source(value)) is not None:
        node.check(steps.Equals(source))
    elif type(value) in (tuple, list):
        guard_length(translation, node)
        for index in range(len(value)):
            guard_constant(translation, translation.tree.load(node, "item", index))
    elif type(value).__module__ == "numpy" and hasattr(value, "item"):
        translation.tree.type_of(node)
        guard_constant(translation, translation.tree.load(translation.tree.load(node, "attr", "item"), "call"))
    elif (
        type(value).__eq__ is object.__eq__ or isinstance(value, types.CodeType) or hasattr(type(value), "__members__")
    ):
        translation.tree.pin(node)
    else:
        _contents(translation, node)


def _contents(translation: Translation, node: GuardNode, guard: Guard | None = None) -> None:
    if (text := contents(node.value)) is None:
        raise Untranslatable(f"a {type(node.value).__qualname__} is not a plain value")
    translation.tree.type_of(node)
    node.check(steps.Contents(text))


def _subclass_metadata(translation: Translation, node: GuardNode, guard: Guard) -> None:
    if (description := torchao_tensors.described_by(node.value)) is None:
        _contents(translation, translation.tree.load(node, "subclass_metadata"))
        return
    for name in description.metadata:  # a model has hundreds of these tensors, and flattening one runs Python
        if name not in ("dtype", "shape"):  # the tensor's own guard covers these
            _guard_fields(translation, translation.tree.load(node, "attr", name))


def _guard_fields(translation: Translation, node: GuardNode) -> None:
    """Guard a value field by field, down to single values, which then pass by a quick identity test."""
    tree = translation.tree
    if type(node.value) in (list, tuple):
        guard_length(translation, node)
        parts = [tree.load(node, "item", index) for index in range(len(node.value))]
    elif (fields := torchao_tensors.fields_of(node.value)) is not None:
        tree.type_of(node)
        parts = [tree.load(node, "attr", name) for name in fields]
    else:
        guard_constant(translation, node)
        parts = []
    for part in parts:
        _guard_fields(translation, part)


def _guard_inner_names(translation: Translation, tensor: GuardNode) -> bool:
    """Guard which inner tensors a torchao tensor has, without flattening it. Returns False for any other tensor."""
    if (description := torchao_tensors.described_by(tensor.value)) is None:
        return False
    for name in description.optional_tensors:
        if (inner := translation.tree.load(tensor, "attr", name)).value is None:
            guard_constant(translation, inner)
    return True


def guard_length(translation: Translation, node: GuardNode, guard: Guard | None = None) -> None:
    if not isinstance(node.value, dict):
        translation.tree.type_of(node)
    node.check(steps.Length(len(node.value)))


def _keys(translation: Translation, node: GuardNode, guard: Guard) -> None:
    mapping = node.value
    if dynamo_guards.is_node_registry(mapping):
        raise Untranslatable("the pytree registry differs between processes")
    if guard_simple_keys(translation.tree, node, is_ordered=node is not translation.keywords):
        return
    if not isinstance(mapping, dict):
        raise Untranslatable("its keys are not plain values")
    guard_length(translation, node)
    for index in range(len(mapping)):
        guard_constant(translation, translation.tree.load(node, "key_at", index))


def _contains(translation: Translation, node: GuardNode, guard: Guard) -> None:
    key, expected = guard.options["key"], guard.meaning == "contains"
    if (source := try_source(key)) is not None:
        node.check(steps.Contains(source, expected))
    elif is_named_key(key) and isinstance(node.value, set | frozenset | dict):
        translation.relations.has_member(node, key_node(translation.tree, key), expected)
    else:
        raise Untranslatable("its key is not a plain value")


def _open_key(translation: Translation, node: GuardNode, guard: Guard) -> None:
    table = translation.sources.node(guard.options["table"])
    translation.tree.type_of(node)
    translation.tree.type_of(table)
    translation.relations.has_member(table, node, guard.options["is_present"])


def _absent_from_dict(translation: Translation, node: GuardNode, guard: Guard) -> None:
    translation.tree.load(node, "attr" if isinstance(node.value, type) else "generic_attr", "__dict__").check(
        steps.Contains(repr(guard.options["attr"]), False)
    )


def _has_attr(translation: Translation, node: GuardNode, guard: Guard) -> None:
    node.check(steps.HasAttr(guard.options["attr"], hasattr(node.value, guard.options["attr"])))


def _not_none(translation: Translation, node: GuardNode, guard: Guard) -> None:
    node.check(steps.NotNone())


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
            _subclass(translation, node)


def _subclass(translation: Translation, tensor: GuardNode) -> None:
    """Guard a subclass's `__torch_dispatch__`, which is compiled in. Across processes, piece keys cover it too."""
    kind = translation.tree.type_of(tensor)
    handler = translation.tree.load(kind, "attr", attributes.TORCH_DISPATCH)
    is_method = isinstance(handler.value, types.MethodType)
    translation.tree.pin_function(translation.tree.load(handler, "attr", "__func__") if is_method else handler)
    if reference_to(kind.value) is None:
        translation.tree.pin_address(kind)


# By `Guard.meaning`. `_torch/dynamo/guards.py` says which of Dynamo's kinds have each meaning.
RULES: dict[str, Callable[[Translation, GuardNode, Guard], None]] = {
    "identity": _identity,
    "type": _type,
    "function": _function,
    "constant": guard_constant,
    "contents": _contents,
    "not none": _not_none,
    "length": guard_length,
    "keys": _keys,
    "contains": _contains,
    "lacks": _contains,
    "open key": _open_key,
    "has attribute": _has_attr,
    "absent from dict": _absent_from_dict,
    "tensor": _tensor,
    "subclass metadata": _subclass_metadata,
}
