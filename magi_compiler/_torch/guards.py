"""Dynamo's guards and sources, in terms that do not depend on its version."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._functorch._aot_autograd import utils as autograd_utils
from torch.utils import _pytree

from magi_compiler._torch.dynamo import Capture

GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
MEMBER_DICTS = ("_parameters", "_buffers", "_modules")

# The first step of every program checks the state that these cover, and more.
IN_THE_STATE_STEP = {
    *("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE", "TORCH_FUNCTION_STATE"),
    *("DUAL_LEVEL", "FUNCTORCH_STACK_MATCH", "NO_TANGENT_MATCH"),
    "FX_ANNOTATION",  # this only labels nodes, and pieces carry no labels
}
BY_IDENTITY = {"ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "NATIVE_METHOD_MATCH"}


class Untranslatable(Exception):
    """A guard that has no equivalent among our steps."""


@dataclass(frozen=True)
class Guard:
    kind: str
    source: Any
    options: dict[str, Any]


def guards_of(capture: Capture) -> Iterator[Guard]:
    for guard in capture.state.guards:
        create = guard.create_fn
        options = dict(create.keywords) if isinstance(create, functools.partial) else {}
        kind = guard.create_fn_name()
        if "invert" in options:  # before torch 2.13, one kind served both senses
            kind = kind.replace("_CONTAINS", "_NOT_CONTAINS") if options["invert"] else kind
        if kind == "HASATTR" and "attr" not in options:  # before torch 2.13, its source was the attribute itself
            member: Any = guard.originating_source
            member = member.base if isinstance(member, sources.NNModuleSource) else member
            yield Guard(kind, member.base, {"attr": getattr(member, "member", "__code__")})
            continue
        is_by_identity = kind == "TENSOR_MATCH" and torch._dynamo.guards.match_on_id_for_tensor(guard)
        yield Guard("ID_MATCH" if is_by_identity else kind, guard.originating_source, options)


_TRANSPARENT = {
    *("NNModuleSource", "UnspecializedNNModuleSource", "UnspecializedBuiltinNNModuleSource", "FSDPNNModuleSource"),
    *("OptimizerSource", "SkipGuardSource"),
}
_ATTRIBUTES = {"AttrSource", "CellContentsSource", "ParamBufferSource", "UnspecializedParamBufferSource", "GradSource"}
_FIXED_LOADS = {
    "TypeSource": ("type", None),
    "TypeDictSource": ("attr", "__dict__"),
    "TypeMROSource": ("attr", "__mro__"),
    "CodeSource": ("attr", "__code__"),
    "ClosureSource": ("attr", "__closure__"),
    "NamedTupleFieldsSource": ("attr", "_fields"),
    "DataclassFieldsSource": ("dataclass_fields", None),
    "WeakRefCallSource": ("call", None),
    "CallFunctionNoArgsSource": ("call", None),
    "FloatTensorSource": ("float_tensor", None),
    "NumpyTensorSource": ("from_numpy", None),
    "DynamicScalarSource": ("int", None),
}
_INDEXED_LOADS = {
    "ListGetItemSource": "list_item",
    "ConstDictKeySource": "key_at",
    "NonSerializableSetGetItemSource": "member_at",
}


def root_of(source: Any) -> tuple[str, Any] | None:
    """("local" | "global" | "module" | "mode", its name), or None if the source is a load from another."""
    kind = type(source).__name__
    if isinstance(source, sources.ChainedSource):
        return None
    if kind == "LocalSource":
        return "local", source.local_name
    if kind == "GlobalSource":
        return "global", source.global_name
    if kind in ("ImportSource", "TorchSource"):
        return "module", getattr(source, "module_name", "torch")
    if kind == "TorchFunctionModeStackSource":
        return "mode", source.ind
    raise Untranslatable(kind)


def loads_of(source: Any) -> list[tuple[str, Any]]:
    """The loads that lead from `source.base` to the source."""
    kind = type(source).__name__
    if kind in _TRANSPARENT:
        return []
    if kind in _ATTRIBUTES:
        return [("attr", name) for name in source.member.split(".")]
    if kind in _FIXED_LOADS:
        return [_FIXED_LOADS[kind]]
    if kind in _INDEXED_LOADS:
        return [(_INDEXED_LOADS[kind], source.index)]
    if kind == "GenericAttrSource":
        return [("generic_attr", source.member)]
    if kind == "DefaultsSource":
        return [("attr", source.field), ("item", source.idx_key)]
    if kind == "GetItemSource":
        return [("item", source.unpack_slice() if source.index_is_slice else source.index)]
    if kind in ("DictGetItemSource", "DictSubclassGetItemSource"):
        by_position = isinstance(source.index, sources.ConstDictKeySource)
        return [("value_at", source.index.index) if by_position else ("dict_item", source.index)]
    if kind == "ContextVarGetSource" and not source.has_default:
        return [("attr", "get"), ("call", None)]
    if kind == "CallMethodItemSource":
        return [("attr", "item"), ("call", None)]
    if kind == "SubclassAttrListSource":
        return [("attr", "__tensor_flatten__"), ("call", None), ("item", 0)]
    raise Untranslatable(kind)


def is_plain_path(source: Any) -> bool:
    """Whether the source is an argument followed by attributes and items with simple keys."""
    try:
        while (root := root_of(source)) is None:
            if not all(
                kind in ("attr", "item", "dict_item") and type(key) in (str, int) for kind, key in loads_of(source)
            ):
                return False
            source = source.base
    except Untranslatable:
        return False
    return root[0] == "local"


def is_node_registry(value: Any) -> bool:
    """The pytree registry, which grows with what a process happens to import."""
    return value is _pytree.SUPPORTED_NODES


def is_module_plumbing(label: str) -> bool:
    """Whether the attribute of this name is one of the dicts in which a module keeps its members."""
    return (name := label.strip("'")) in MEMBER_DICTS or name == "__dict__" or "_hooks" in name


def tensor_layout(capture: Capture, source: Any) -> tuple[list[int | None], list[int | None]]:
    """Sizes and strides, with None where they are symbolic."""
    layout = capture.state.input_source_to_sizes_strides[source]
    if any(isinstance(size, torch.SymInt) and size.node.is_nested_int() for size in layout["size"]):
        raise Untranslatable("a nested tensor")
    sizes, strides = ([None if isinstance(x, torch.SymInt) else x for x in layout[part]] for part in ("size", "stride"))
    return sizes, strides


def bakes_in_saved_tensor_hooks() -> bool:
    return bool(autograd_utils.saved_tensors_hooks_are_inlineable(autograd_utils.top_saved_tensors_hooks()))


def shape_conditions(capture: Capture, spell: Callable[[Any], str]) -> list[str]:
    """Python conditions on the symbolic sizes and scalars. `spell` gives the variable that holds a source's value."""

    def reference(source: Any) -> str:
        kind = type(source).__name__
        if kind == "TensorPropertySource":
            query = source.prop.name.lower()
            return f"{spell(source.base)}.{query}({'' if source.idx is None else source.idx})"
        if kind == "CallMethodItemSource" and type(source.base).__name__ == "FloatTensorSource":
            return spell(source.base.base)
        return f"(-{reference(source.base)})" if kind == "NegateSource" else spell(source)

    shape_env = capture.state.shape_env
    fakes = shape_env.tracked_fakes or []
    produced = shape_env.produce_guards_verbose(
        [each.fake for each in fakes],
        [each.source for each in fakes],
        input_contexts=[each.symbolic_context for each in fakes],
        source_ref=reference,
        ignore_static=True,
        langs=("python",),
    )
    # Dynamo leaves fixed sizes to the tensors' own guards, but wrote those before a backend could fix any.
    fixed_since = [
        f"{spell(each.source)}.{query}({dim}) == {extent.node.expr}"
        for each in fakes
        if isinstance(each.fake, torch.Tensor) and each.fake.layout is torch.strided
        for query in ("size", "stride")
        for dim, extent in enumerate(getattr(each.fake, query)())
        if isinstance(extent, torch.SymInt) and not extent.node.is_nested_int() and extent.node.expr.is_Integer
    ]
    return [*produced[0].exprs, *fixed_since]


class DynamoChecker:
    """Dynamo's own check of all its guards. It works only in the process that traced."""

    def __init__(self, capture: Capture) -> None:
        code = capture.entry.__code__
        self._names = code.co_varnames[: code.co_argcount - 1]  # the last is for the weights
        self._manager = capture.output.graph_capture_output.build_guards(code).guard_manager

    def _locals(self, roots: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, roots, strict=True))

    def __call__(self, *roots: Any) -> bool:
        return bool(self._manager.check(self._locals(roots)))

    def explain(self, *roots: Any) -> str | None:
        result = self._manager.check_verbose(self._locals(roots))
        return None if result.result else "; ".join(part.split("#")[0].strip() for part in result.verbose_code_parts)
