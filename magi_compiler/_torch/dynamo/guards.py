"""Dynamo's guards and sources, in terms that do not depend on its version."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder
from torch._functorch._aot_autograd import utils as autograd_utils
from torch.utils import _pytree

from magi_compiler._torch import attributes, versions
from magi_compiler._torch.dynamo.capturing import Capture, user_line
from magi_compiler._torch.dynamo.repairs import memoised, notes, open_keys
from magi_compiler._torch.names import name_in, names_in, word_in
from magi_compiler._torch.patches import HOOK, Patches, Wrap, repair


def _kinds(meaning: str, *names: str, since: tuple[int, int] = (0, 0)) -> dict[str, str]:
    return {name_in("torch._dynamo.guards:GuardBuilder", name, since): meaning for name in names}


# What each of Dynamo's kinds of guard requires. `guards/rules.py` has a rule for each meaning. A kind that is not here
# is left to Dynamo's own checker, so that the program is not stored.
_MEANINGS = {
    # The first step of every program checks the state that these cover, and more.
    **_kinds("torch state", "GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE"),
    **_kinds("torch state", "TORCH_FUNCTION_STATE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
    **_kinds("torch state", "NO_TANGENT_MATCH", since=(2, 16)),
    **_kinds("torch state", "FX_ANNOTATION", since=(2, 16)),  # this only labels nodes, and pieces carry no labels
    **_kinds("shapes", "SHAPE_ENV"),
    **_kinds("saved tensor hooks", "AUTOGRAD_SAVED_TENSORS_HOOKS"),
    **_kinds("same object", "DUPLICATE_INPUT"),
    **_kinds("identity", "ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"),
    **_kinds("identity", "NATIVE_METHOD_MATCH", since=(2, 16)),
    **_kinds("type", "TYPE_MATCH"),
    **_kinds("function", "CLOSURE_MATCH"),
    **_kinds("function", "FUNCTION_CODE_MATCH", since=(2, 16)),
    **_kinds("constant", "CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"),
    **_kinds("contents", "DTENSOR_SPEC_MATCH", "OPAQUE_OBJ_GUARD_FN_MATCH"),
    **_kinds("contents", "FAKE_SCRIPT_TYPE_MATCH", since=(2, 13)),
    **_kinds("not none", "NOT_NONE_MATCH", "WEAKREF_ALIVE"),
    **_kinds("length", "SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"),
    **_kinds("keys", "DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"),
    **_kinds("keys", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH", since=(2, 16)),
    **_kinds("contains", "DICT_CONTAINS", "SET_CONTAINS"),
    **_kinds("lacks", "DICT_NOT_CONTAINS", "SET_NOT_CONTAINS", since=(2, 13)),
    **_kinds("has attribute", "HASATTR"),
    **_kinds("absent from dict", "NOT_PRESENT_IN_GENERIC_DICT"),
    **_kinds("tensor", "TENSOR_MATCH"),
    **_kinds("subclass metadata", "TENSOR_SUBCLASS_METADATA_MATCH"),
    open_keys.OPEN_KEY.__name__: "open key",
    notes.NOTE.__name__: "note",
}


_TAKE_A_DEVICE = name_in("torch.utils._device", "_device_constructors")
_IS_NAN = word_in("torch._dynamo.guards", "__math_isnan")


class Untranslatable(Exception):
    """A guard or source of Dynamo's that our own storable guards (`guards/steps/`) cannot express."""


@dataclass(frozen=True)
class Guard:
    """One of Dynamo's guards: what it requires of the value at `source`."""

    kind: str  # Dynamo's name for it, for messages
    meaning: str | None  # ours, from `_MEANINGS`
    source: Any
    options: dict[str, Any]
    stack: Any = None  # the traced frames that caused it

    def place(self) -> str:
        """The text ", at FILE:LINE" for the user's line that caused the guard, or "" if there is none."""
        line = user_line([frame for frame in self.stack or () if not versions.is_versioned_file(frame.filename)])
        return f", at {line}" if line else ""


def meaning_of(guard: Any) -> str | None:
    """Our name for what one of Dynamo's guards requires, or None for a kind that we do not know."""
    return _MEANINGS.get(guard.create_fn_name())


def guards_of(capture: Capture) -> Iterator[Guard]:
    for guard in capture.state.guards:
        create = guard.create_fn
        options = dict(create.keywords) if isinstance(create, functools.partial) else {}
        kind = guard.create_fn_name()
        meaning = meaning_of(guard)
        source: Any = guard.originating_source
        if meaning == "contains" and source.name.endswith(f".{_TAKE_A_DEVICE}()"):
            continue  # the release fixes this set. Only 2.11 guards its members, so this can go with it
        # The first two cases can go with torch 2.12.
        if meaning == "contains" and options.get("invert"):  # one kind served both senses
            meaning = "lacks"
        elif meaning == "has attribute" and "attr" not in options:  # its source was the attribute itself
            member: Any = source.base if isinstance(source, sources.NNModuleSource) else source
            source, options = member.base, {"attr": getattr(member, "member", "__code__")}
        elif meaning == "tensor" and torch._dynamo.guards.match_on_id_for_tensor(guard):
            meaning = "identity"
        yield Guard(kind, meaning, source, options, guard.user_stack)


_SOURCES = "torch._dynamo.source"


def _source(name: str, since: tuple[int, int] = (0, 0)) -> str:
    return name_in(_SOURCES, name, since)


# Sources are told apart by the names of their exact classes, because a subclass often means another load.
_TRANSPARENT = {
    *names_in(_SOURCES, "NNModuleSource", "UnspecializedNNModuleSource", "UnspecializedBuiltinNNModuleSource"),
    *names_in(_SOURCES, "FSDPNNModuleSource", "OptimizerSource", "SkipGuardSource"),
}
_ATTRIBUTES = names_in(
    _SOURCES, "AttrSource", "CellContentsSource", "ParamBufferSource", "UnspecializedParamBufferSource", "GradSource"
)
_CONTEXT_VARIABLE = _source("ContextVarGetSource", since=(2, 14))
_FIXED_LOADS = {
    _source("TypeSource"): ("type", None),
    _source("TypeDictSource"): ("attr", "__dict__"),
    _source("TypeMROSource"): ("attr", "__mro__"),
    _source("CodeSource"): ("attr", "__code__"),
    _source("ClosureSource"): ("attr", "__closure__"),
    _source("NamedTupleFieldsSource"): ("attr", "_fields"),
    _source("DataclassFieldsSource"): ("dataclass_fields", None),
    _source("WeakRefCallSource"): ("call", None),
    _source("CallFunctionNoArgsSource"): ("call", None),
    _source("FloatTensorSource"): ("float_tensor", None),
    _source("NumpyTensorSource"): ("from_numpy", None),
    _source("DynamicScalarSource"): ("int", None),
    _source("MappingProxyMappingSource", since=(2, 16)): ("viewed_mapping", None),
}
_INDEXED_LOADS = {
    _source("ListGetItemSource"): "list_item",
    _source("ConstDictKeySource"): "key_at",
    _source("NonSerializableSetGetItemSource"): "member_at",
}


def root_of(source: Any) -> tuple[str, Any] | None:
    """A root source as ("local" | "global" | "module" | "mode", its name). None for a chained source."""
    if isinstance(source, sources.ChainedSource):
        return None
    if type(source) is sources.LocalSource:
        return "local", source.local_name
    if type(source) is sources.GlobalSource:
        return "global", source.global_name
    if type(source) is sources.ImportSource:
        return "module", source.module_name
    if type(source) is sources.TorchFunctionModeStackSource:
        return "mode", source.ind
    raise Untranslatable(type(source).__name__)


def loads_of(source: Any) -> list[tuple[str, Any]]:
    """The lookups that lead from `source.base` to the source, each a kind and an operand, such as ("attr", "bias")."""
    kind = type(source).__name__
    if kind in _TRANSPARENT:
        return []
    if kind in _ATTRIBUTES:
        return [("attr", name) for name in source.member.split(".")]
    if kind in _FIXED_LOADS:
        return [_FIXED_LOADS[kind]]
    if kind in _INDEXED_LOADS:
        return [(_INDEXED_LOADS[kind], source.index)]
    if type(source) is memoised.CachedCallSource:
        return [("call_with", source.arguments)]
    if type(source) is sources.GenericAttrSource:
        return [("generic_attr", source.member)]
    if type(source) is sources.DefaultsSource:
        return [("attr", source.field), ("item", source.idx_key)]
    if type(source) is sources.GetItemSource:
        return [("item", source.unpack_slice() if source.index_is_slice else source.index)]
    if type(source) in (sources.DictGetItemSource, sources.DictSubclassGetItemSource):
        by_position = isinstance(source.index, sources.ConstDictKeySource)
        return [("value_at", source.index.index) if by_position else ("dict_item", source.index)]
    if type(source) is open_keys.ItemByKey:  # in the call that was traced
        return [("dict_item", source.traced_key)]
    if kind == _CONTEXT_VARIABLE and not source.has_default:
        return [("attr", "get"), ("call", None)]
    if type(source) is sources.CallMethodItemSource:
        return [("attr", "item"), ("call", None)]
    if lists_inner_tensors(source):
        return [("attr", attributes.TENSOR_FLATTEN), ("call", None), ("item", 0)]
    raise Untranslatable(kind)


def open_key_of(source: Any) -> Any:
    """The source of an item's key, if that key may differ in each call. None for any other source."""
    return source.key if type(source) is open_keys.ItemByKey else None


def lists_inner_tensors(source: Any) -> bool:
    """Whether the source gives the names of the inner tensors of `source.base`."""
    return type(source) is sources.SubclassAttrListSource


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
    """Whether the value is the pytree registry, which grows with what a process happens to import."""
    return value is _pytree.SUPPORTED_NODES


def tensor_layout(capture: Capture, source: Any) -> tuple[list[int | None], list[int | None]]:
    """Sizes and strides, with None where they are symbolic."""
    layout = capture.state.input_source_to_sizes_strides[source]
    if any(isinstance(size, torch.SymInt) and size.node.is_nested_int() for size in layout["size"]):
        raise Untranslatable("a nested tensor")
    sizes, strides = ([None if isinstance(x, torch.SymInt) else x for x in layout[part]] for part in ("size", "stride"))
    return sizes, strides


def bakes_in_saved_tensor_hooks() -> bool:
    return bool(autograd_utils.saved_tensors_hooks_are_inlineable(autograd_utils.top_saved_tensors_hooks()))


def shape_conditions(capture: Capture, spell: Callable[[Any, str], str]) -> list[str]:
    """Python conditions on the symbolic sizes and scalars.

    `spell` gives the text that stands for a term: a source and what is asked of its value, such as ".size(0)" or "".
    """

    def reference(source: Any) -> str:
        if type(source) is sources.TensorPropertySource:
            query = source.prop.name.lower()
            return spell(source.base, f".{query}({'' if source.idx is None else source.idx})")
        if type(source) is sources.CallMethodItemSource and type(source.base) is sources.FloatTensorSource:
            return spell(source.base.base, "")
        return f"(-{reference(source.base)})" if type(source) is sources.NegateSource else spell(source, "")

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
        spell(each.source, f".{query}({dim})") + f" == {extent.node.expr}"
        for each in fakes
        if isinstance(each.fake, torch.Tensor) and each.fake.layout is torch.strided
        for query in ("size", "stride")
        for dim, extent in enumerate(getattr(each.fake, query)())
        if isinstance(extent, torch.SymInt) and not extent.node.is_nested_int() and extent.node.expr.is_Integer
    ]
    return [text.replace(_IS_NAN, "math.isnan") for text in (*produced[0].exprs, *fixed_since)]


@contextmanager
def _as_it_was_built() -> Iterator[None]:
    """Leave inference mode, as a compile does. The mode changes what Dynamo's checker sees of each tensor."""
    if torch.is_inference_mode_enabled():
        has_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            yield
    else:
        yield


def _manager_of(original: Any, builder: Any, where: Any) -> Any:
    """Find the guard manager for a source, which may be one of ours. An `ItemByKey` is found under the traced key."""
    if type(where) is memoised.CachedCallSource:
        value, base = builder.get(where), builder.get_guard_manager_from_source(where.base)
        return base.lambda_manager(where.call, where.name, value, builder.get_guard_manager_type(where, value))
    if type(where) is open_keys.ItemByKey:
        where = sources.DictGetItemSource(where.base, where.traced_key)
    return original(builder, where)


@repair(HOOK, "test_dynamos_own_checker_asks_the_cache_too")
def _our_sources_in_dynamos_checker() -> Patches:
    yield Wrap(GuardBuilder, "get_guard_manager_from_source", _manager_of)


class DynamoChecker:
    """Dynamo's own check of all its guards. It works only in the process that traced."""

    def __init__(self, capture: Capture) -> None:
        code = capture.entry.__code__
        self._names = code.co_varnames[: code.co_argcount]
        with _our_sources_in_dynamos_checker():
            self._manager = capture.output.graph_capture_output.build_guards(code).guard_manager

    def _locals(self, roots: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, (*roots, None), strict=True))  # the last is for the weights, as in the trace

    def __call__(self, *roots: Any) -> bool:
        with _as_it_was_built():
            return bool(self._manager.check(self._locals(roots)))

    def explain(self, *roots: Any) -> str | None:
        with _as_it_was_built():
            result = self._manager.check_verbose(self._locals(roots))
        return None if result.result else "; ".join(part.split("#")[0].strip() for part in result.verbose_code_parts)
