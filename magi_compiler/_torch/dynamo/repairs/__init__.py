"""Repairs to Dynamo that last for one trace. Each prevents a wrong result, and can go when Dynamo is fixed."""

import copyreg
import functools
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch._dynamo import config, exc, source
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import (
    InliningInstructionTranslator,
    InstructionTranslator,
    InstructionTranslatorBase,
)
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    AutogradFunctionVariable,
    ConstDictVariable,
    PythonModuleVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    builder,
    dicts,
    functions,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import DelayGraphBreakVariable, RandomVariable
from torch._dynamo.variables.tensor import UntypedStorageVariable
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import RNNBase

from magi_compiler._torch import generated, shapes, state, versions
from magi_compiler._torch.dynamo import dispatchers, symbolic_index
from magi_compiler._torch.dynamo.breaks import break_graph
from magi_compiler._torch.dynamo.dispatchers import OnBuiltin, OnInstruction
from magi_compiler._torch.dynamo.repairs import (
    backward_breaks,
    class_writes,
    container_writes,
    containers,
    dict_positions,
    encoder,
    equality,
    formatting,
    inexact_numbers,
    input_attributes,
    membership,
    memoised,
    notes,
    number_subclasses,
    numpy_results,
    op_state,
    open_keys,
    set_order,
    streams,
    symbolic_numbers,
    tensor_data,
    torch_callees,
    traced_backward,
    truth,
    unbacked_strides,
    undone_writes,
    value_errors,
)
from magi_compiler._torch.names import name_in
from magi_compiler._torch.patches import wrapped

_REDUCE = name_in("torch._dynamo.polyfills.copy", "reduce_ex_user_defined_object", since=(2, 13))


@contextmanager
def repaired(make_scope: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """Apply all the repairs during the block. Dynamo's lock must be held, so that no other trace runs meanwhile."""
    _forget_special_methods()
    with ExitStack() as stack:
        pinned = {name: value for name, value in state.PINNED_DYNAMO_SETTINGS.items() if hasattr(config, name)}
        stack.enter_context(config.patch(pinned))  # a setting that this torch lacks cannot have been changed
        appends = containers.Appends()
        stack.enter_context(appends.watching())
        repairs = [*_repairs(make_scope), *_sparing_guards(appends)]
        stack.enter_context(dispatchers.applying(each for each in repairs if isinstance(each, dispatchers.Rule)))
        for owner, name, repair in (each for each in repairs if not isinstance(each, dispatchers.Rule)):
            if name not in dir(owner):  # `hasattr` would find the metaclass's `__call__`
                raise versions.lacks(f"{owner.__name__}.{name}, without whose repair results could be wrong")
            stack.enter_context(wrapped(owner, name, repair))
        yield


def _repairs(make_scope: Callable[[dict[str, Any]], Any]) -> list[Any]:
    """The repairs for this release of torch.

    Each is a rule for an instruction or a builtin, or else an owner, the name of one of its functions, and a wrapper.
    """
    release = versions.release()
    get_attribute = "var_getattr" if release < (2, 14) else "tp_getattro_impl"
    own_globals = functools.partial(_own_globals, make_scope, {})
    repairs: list[Any] = [
        (InliningInstructionTranslator, "get_globals_source_and_value", own_globals),
        (InstructionTranslatorBase, "_load_attr", _guard_missing_attribute),
        (PythonModuleVariable, "call_obj_hasattr", _guard_hasattr),
        (UserFunctionVariable, "call_obj_hasattr", _guard_hasattr),
        (PythonModuleVariable, get_attribute, _guard_missing_member),
        (UserFunctionVariable, "bind_args", _guard_closure_and_defaults),
        (InstructionTranslatorBase, "inline_user_function_return", _trace_encoder_as_eager),
        (InstructionTranslatorBase, "inline_user_function_return", _copy_items_too),
        (AutogradFunctionVariable, "call_apply", _keep_custom_rules),
        (TensorVariable, "_method_register_hook", _break_at_gradient_hook),
        (UntypedStorageVariable, "call_method", _break_at_storage_resize),
        *backward_breaks.REPAIRS,
        *traced_backward.REPAIRS,
        (VariableBuilder, "_wrap", notes.callable_read),
        (builder, "wrap_to_fake_tensor_and_record", _as_unwritten),
        (builder, "make_dupe_guard", notes.met_again),
        (SideEffects, "mutation", notes.written),
        (SideEffects, "store_attr", notes.written),
        (functions, "invoke_and_store_as_constant", notes.constant_call),
        *notes.repairs(),
        unbacked_strides.REPAIR,
        membership.REPAIR,
        *memoised.repairs(),
        *symbolic_index.REPAIRS,
        *symbolic_numbers.REPAIRS,
        *formatting.repairs(),
        *equality.repairs(),
        *numpy_results.REPAIRS,
        *number_subclasses.repairs(),
        *streams.repairs(),
        *container_writes.repairs(),
        *dict_positions.repairs(),
        *undone_writes.repairs(),
        *truth.repairs(),
        input_attributes.REPAIR,
        *class_writes.repairs(),
        *inexact_numbers.REPAIRS,
        *op_state.repairs(),
        *set_order.REPAIRS,
        *tensor_data.REPAIRS,
        *torch_callees.repairs(),
        *value_errors.REPAIRS,
        (RandomVariable, "__init__", _break_at_own_generator),
    ]
    if release >= (2, 14):
        repairs += [(UserFunctionVariable, get_attribute, _guard_missing_member)]
    if release > (2, 14):
        repairs += [(VariableBuilder, "wrap_module", _break_at_recurrent_module)]
    if release < (2, 14):
        repairs += [(TensorVariable, "_sync_if_inplace_mutation", _follow_every_write)]
        repairs += symbolic_numbers.CLASS_REPAIRS
    if not _guards_missing_keys():  # this can go with torch 2.15
        repairs += [(ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key)]
    if hasattr(dicts, "DunderDictVariable"):
        names = ("install_dict_keys_match_guard", "install_dict_contains_guard")
        repairs += [(dicts.DunderDictVariable, name, _guard_instance_dict) for name in names]
    elif release < (2, 13):
        repairs += [(UserDefinedObjectVariable, "has_key_in_generic_dict", _guard_instance_key)]
    else:
        raise versions.lacks("DunderDictVariable, without whose repair results could be wrong")
    return repairs


def _sparing_guards(appends: containers.Appends) -> list[Any]:
    """The repairs that avoid a recompile by dropping needless guards, in the same form as `_repairs`."""
    lookups = containers.Lookups()
    whole = ("as_python_constant", "as_proxy", "repr_impl", "tp_repr_impl")  # the last two come with later releases
    key_tests = ["_safe_ordered_dict_key"] * (versions.release() >= (2, 16))
    return [
        *((builder, name, containers.hashes_harmlessly) for name in key_tests),
        (VariableBuilder, "_wrap", lookups.built),
        (source.ConstDictKeySource, "reconstruct", lookups.key_loaded),
        (ConstDictVariable, "install_dict_contains_guard", lookups.tested),
        (ConstDictVariable, "len", lookups.measured),
        OnBuiltin([operator.not_], lookups.negated),
        *((ConstDictVariable, name, lookups.seen_whole) for name in whole if hasattr(ConstDictVariable, name)),
        (ConstDictVariable, "getitem_const", lookups.item_read),
        (ConstDictVariable, "getitem_const_raise_exception_if_absent", lookups.item_read),
        (VariableBuilder, "_wrap", appends.built),
        (BaseListVariable, "clone", appends.cloned),
        (InstructionTranslatorBase, "call_function", appends.call),
        OnInstruction(["INPLACE_ADD", "BINARY_OP"], appends.added_in_place),
        (SideEffects, "codegen_update_mutated", appends.replayed),
        *open_keys.repairs(),  # last, so that no other rule reads the key first
    ]


def _guards_missing_keys() -> bool:
    install = getattr(ConstDictVariable, "install_dict_contains_guard", None)
    return install is not None and "key_present" in inspect.signature(install).parameters


def _forget_special_methods() -> None:
    """Clear Dynamo's permanent cache of each class's special methods, which would miss one added since."""
    for module in ("object_protocol", "base"):
        for member in getattr(sys.modules.get(f"torch._dynamo.variables.{module}"), "__dict__", {}).values():
            if isinstance(member, functools._lru_cache_wrapper) and member.__module__.endswith(module):
                member.cache_clear()


def _own_globals(make_scope: Any, scopes: dict[int, Any], original: Any, frame: Any, name: str) -> Any:
    """Make an inlined function read its own globals.

    Dynamo reads those of the module that `__name__` names. For code run by `exec`, `runpy` or an unregistered
    import, that is another module or none.
    """
    names = frame.f_globals
    module_name = names.get("__name__", "")
    if getattr(sys.modules.get(module_name), "__dict__", None) is names or module_name.startswith("namedtuple_"):
        value, variable, where = original(frame, name)
        if isinstance(where, source.SkipGuardSource):
            where = _in_standard_library(names, name, where)
        return value, variable, where
    scope = scopes.setdefault(id(names), make_scope(names))
    where = source.GlobalSource(frame.output.install_global_by_id("___magi_scope", scope))
    return scope, VariableBuilder(frame, where)(scope), source.AttrSource(where, name)


def _in_standard_library(names: dict[str, Any], name: str, where: Any) -> Any:
    """Guard a standard library global that is a patch or `os.environ`, and note a function. Dynamo guards none."""
    value = names.get(name)
    is_patch = isinstance(value, types.FunctionType) and not versions.is_versioned_file(value.__code__.co_filename)
    if is_patch or value is os.environ:
        return where.base
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        notes.trusted(where.base)
    return where


def _guard_missing_key(original: Any, mapping: Any, frame: Any, key: Any) -> Any:
    """Guard that a missing key stays absent, for code that catches the KeyError as `os.environ.get` does."""
    if key not in mapping:
        mapping.install_dict_contains_guard(frame, [key])
    return original(mapping, frame, key)


def _guard_presence(owner: Any, name: str) -> None:
    """Guard whether the attribute exists. The first form can go with torch 2.12."""
    if owner.source is not None and versions.release() < (2, 13):
        install_guard(source.AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))
    elif owner.source is not None:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))


def _guard_hasattr(original: Any, owner: Any, frame: Any, name: str) -> Any:
    """Guard the result of `hasattr` on a Python module or a function, which Dynamo bakes in with no guard."""
    _guard_presence(owner, name)
    return original(owner, frame, name)


def _guard_missing_member(original: Any, owner: Any, frame: Any, name: str) -> Any:
    """Guard that a missing attribute stays absent, for code that catches the AttributeError."""
    try:
        return original(owner, frame, name)
    except exc.ObservedAttributeError:
        _guard_presence(owner, name)
        raise


def _guard_missing_attribute(original: Any, frame: Any, name: str) -> Any:
    return _guard_missing_member(lambda *_: original(frame, name), frame.stack[-1], frame, name)


def _guard_instance_dict(original: Any, members: Any, *args: Any, **kwargs: Any) -> None:
    """Guard the keys of an instance's `__dict__`, unless torch's own code reads it on the way to a guarded attribute.

    A test for one name guards that name alone. diffusers' models make such tests, and gain attributes as they run.
    """
    output = InstructionTranslator.current_tx().output
    if members.source is None or output.current_tx.f_globals.get("__name__", "").startswith("torch."):
        return
    key = args[1][0] if len(args) == 2 and type(args[1]) in (list, tuple) else None
    guard: Any = GuardBuilder.DICT_KEYS_MATCH
    if key is not None and key.source is None and key.is_python_constant():
        is_present = (name := key.as_python_constant()) in output.resolve_source_value(members.source)
        kind = GuardBuilder.DICT_CONTAINS if is_present else GuardBuilder.DICT_NOT_CONTAINS
        guard = functools.partial(kind, key=name)
    install_guard(members.source.make_guard(guard))


def _guard_instance_key(original: Any, owner: Any, frame: Any, key: str) -> Any:
    """Guard the result of `key in vars(instance)`, which Dynamo does not. This can go with torch 2.12."""
    if owner.source is not None and key not in vars(owner.value):
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=key)))
    else:
        _guard_presence(owner, key)
    return original(owner, frame, key)


def _guard_closure_and_defaults(original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Give a source to a function that has none, such as a constructor, so its closure and defaults are guarded."""
    fn = function.fn
    is_fixed = versions.is_versioned_file(fn.__code__.co_filename)
    is_fixed |= fn.__globals__.get("__name__", "").startswith("namedtuple_")
    has_values = fn.__defaults__ or fn.__kwdefaults__ or set(fn.__code__.co_freevars) - {"__class__"}
    if function.get_source() is None and has_values and not is_fixed:
        where = source.GlobalSource(frame.output.install_global_by_id("___magi_function", fn))
        function = UserFunctionVariable(fn, source=where)
    notes.shared_cells(function, frame.output.side_effects)
    return original(function, frame, args, kwargs)


def _trace_encoder_as_eager(original: Any, frame: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace `encoder.forward` in place of torch's. That file says why, and when this can go."""
    if getattr(function, "fn", None) is encoder.ORIGINAL and frame.f_code is not encoder.forward.__code__:
        frame.output.tracing_context.traced_code.append(encoder.ORIGINAL.__code__)  # so that a patch of it is noticed
        function = UserFunctionVariable(encoder.forward)  # type: ignore[arg-type]
    return original(frame, function, *args, **kwargs)


def _copy_items_too(original: Any, frame: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """Add the items to Dynamo's `__reduce_ex__`, without which a copy of a dict or list subclass would be empty."""
    if getattr(getattr(function, "fn", None), "__name__", None) == _REDUCE and issubclass(
        args[0].python_type(), dict | list
    ):
        function = UserFunctionVariable(_reduce_with_items)  # type: ignore[arg-type]
    return original(frame, function, args, *rest, **options)


def _reduce_with_items(instance: Any, protocol: int) -> tuple[Any, ...]:
    items = (None, iter(instance.items())) if isinstance(instance, dict) else (iter(instance), None)
    return (copyreg.__newobj__, (type(instance),), instance.__dict__ or None, *items)  # type: ignore[attr-defined]


def _follow_every_write(original: Any, tensor: Any, frame: Any, version: int | None, has_tensor_arg: bool) -> None:
    """Refresh a tensor's strides after every in-place method. Dynamo skips one with no tensor argument, like `t_()`."""
    original(tensor, frame, version, True)


def _break_at_gradient_hook(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Break at a hook on a computed tensor. Traced into one piece, it would miss the gradients from other pieces."""
    if tensor.proxy.node.op != "placeholder" or tensor.source is None:
        break_graph(
            "A gradient hook on a tensor that the compiled code computes",
            "Python registers it, so that it sees the gradient from all later uses.",
        )
    return original(tensor, *args, **kwargs)


def _break_at_storage_resize(original: Any, storage: Any, frame: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Break at a storage's `resize_`. Writes move to the graph's end, so kernels would read it before it is filled."""
    if name == "resize_":
        break_graph("A tensor's storage is resized", "Python does that, as compiled code needs memory that stays put.")
    return original(storage, frame, name, *args, **kwargs)


def _as_unwritten(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Undo the version bump from the `set_` through which a fake input shares an earlier one's memory."""
    fake = original(*args, **kwargs)
    if isinstance(fake, FakeTensor) and fake._base is None and shapes.was_written(fake):
        generated.uncount_write(fake)
    return fake


def _break_at_own_generator(*args: Any, **kwargs: Any) -> None:
    """Break at a `random.Random` instance. Dynamo bakes in its state, so each call would get the same numbers."""
    break_graph("It uses a `random.Random` of its own", "Python draws from it, so that it advances.")


def _break_at_recurrent_module(original: Any, maker: Any, module: Any) -> Any:
    """Break at an RNN module. Dynamo uses an unguarded placeholder, and fails later without naming the cause."""
    variable = original(maker, module)
    if type(variable) is DelayGraphBreakVariable and isinstance(module, RNNBase):
        break_graph("Dynamo does not trace an RNN, a GRU or an LSTM")
    return variable


def _keep_custom_rules(original: Any, function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    """Under a `torch.func` transform or forward-mode AD, put the call of an `autograd.Function` itself in the graph.

    Dynamo would trace only its `forward`, and so lose its own `backward`, `jvp` and `vmap`.
    """
    if not state.is_transforming():
        return original(function, frame, args, kwargs)
    kind = function.fn_cls
    notes.compiled_in_untraced(function)

    def apply(*args: Any, **kwargs: Any) -> Any:
        return kind.apply(*args, **kwargs)

    call = frame.output.create_proxy("call_function", apply, *proxy_args_kwargs(args, kwargs))
    return builder.wrap_fx_proxy(frame, call)
