"""Using our attention kernel inside uncompiled custom ops that call `scaled_dot_product_attention`.

The kernel's library is cached like compiled code, so that it is built once and exported with the models that need it.
"""

import json
import types
from collections.abc import Callable
from typing import Any

import torch

from magi_compiler import containers
from magi_compiler._torch import library, state
from magi_compiler.backends.inductor.backend import InductorBackend
from magi_compiler.backends.protocol import Backend
from magi_compiler.cache import layout
from magi_compiler.cache.ingredients import piece_ingredients
from magi_compiler.code_names import cell_values, names_in
from magi_compiler.compiler.miss import CompileContext
from magi_compiler.fingerprint.digests import digest
from magi_compiler.graph import nodes
from magi_compiler.graph.split import Split
from magi_compiler.passes import manager
from magi_compiler.runtime.program import ServedOps


def start(split: Split, backend: Backend, context: CompileContext) -> Callable[[], ServedOps | None]:
    """Start building the attention library if it is needed. The returned function waits for it and stores it."""
    is_on = manager.fuses_attention(context.config)
    if not (is_on and isinstance(backend, InductorBackend) and (ops := _ops_with_attention(split))):
        return lambda: None
    key = digest("attention in ops", json.dumps(piece_ingredients(context.config), sort_keys=True))
    name = layout.piece_name(key, key)
    if name in dict(context.cache.artifacts_for(key, context.stats.notes)):
        return lambda: ServedOps(ops, name)
    pending = backend.compiler.compile_attention()

    def finish() -> ServedOps | None:
        if pending is None:
            return None
        context.cache.add_piece(name, pending.finish(), is_storable=True)
        return ServedOps(ops, name)

    return finish


def _ops_with_attention(split: Split) -> list[str]:
    """List the custom CPU ops between pieces that appear to call `scaled_dot_product_attention`."""
    found = set()
    for node in (unit.members[0] for unit in split.units if unit.piece is None):
        is_on_cpu = all(each.is_cpu for each in nodes.tensors_in(list(map(nodes.value_of, node.all_input_nodes))))
        if is_on_cpu and library.is_users_op(node.target):
            name = library.qualified_name(node.target)
            kernels = getattr(library.definition_of(name), "kernels", {})
            if _calls_attention(kernels.get("cpu") or kernels.get(None)):
                found.add(name)
    return sorted(found)


def _calls_attention(kernel: Any) -> bool:
    """Whether a custom op's Python code names `scaled_dot_product_attention`, and that call can be intercepted.

    It cannot if the code also names a module or a decorated function, whose guards could notice the interception.
    """
    reached = list(containers.reachable(_named_by(kernel), _named_by))
    if any(
        isinstance(each, torch.nn.Module) or (_is_own_function(each) and "__wrapped__" in vars(each))
        for each in reached
    ):
        return False
    return any(each is state.ATTENTION or (type(each) is str and each == state.ATTENTION.__name__) for each in reached)


def _named_by(function: Any) -> list[Any]:
    """List the names in a function's code, and the closure values and globals it uses. Empty for torch's functions."""
    function = function.__func__ if isinstance(function, types.MethodType) else function
    if not _is_own_function(function):
        return []
    names = names_in(function.__code__).names
    return [*names, *cell_values(function), *map(function.__globals__.get, names)]


def _is_own_function(value: Any) -> bool:
    """Whether the value is a Python function from outside torch."""
    return type(value) is types.FunctionType and str(value.__module__).partition(".")[0] != "torch"
