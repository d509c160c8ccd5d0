"""Skipping slow steps of Inductor's compile that a graph does not need. The generated code stays the same."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._inductor import compile_fx
from torch._inductor.codegen import cpp
from torch._inductor.fx_passes import fuse_attention, joint_graph
from torch._inductor.pattern_matcher import init_once_fakemode
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from magi_compiler._torch.patches import SPEED, Patches, Shadow, Switch, Wrap, repair
from magi_compiler._torch.shapes import ROUNDINGS

STRIDES = sys.modules[cpp.stride_at_vec_range.__module__]  # where strides are read; that moved in torch 2.13
_IN_A_PLAIN_INDEX = (sympy.Symbol, sympy.Integer, sympy.Add, sympy.Mul, FloorDiv, ModularIndexing)


@contextmanager
def taken() -> Iterator[None]:
    with _quick_strides(), _attention_patterns_on_demand():
        yield


@repair(SPEED, "test_a_plain_index_is_not_simplified_in_full")
def _quick_strides() -> Patches:
    yield Shadow(STRIDES, "sympy", SimpleNamespace(simplify=_simplify))


def _simplify(index: Any) -> Any:
    """A quicker `sympy.simplify` for reading an index's stride along a loop. A sum of products is only expanded.

    An int that is rounded from a float is treated as a plain symbol, since simplifying inside one can take minutes.
    """
    names = {each: sympy.Dummy(integer=True) for each in index.atoms(*ROUNDINGS)}
    return _simplify_named(index.xreplace(names)).xreplace({name: each for each, name in names.items()})


def _simplify_named(index: Any) -> Any:
    is_plain = all(map(_is_plain_part, sympy.preorder_traversal(index)))
    return sympy.expand_mul(index) if is_plain else sympy.simplify(index)


def _is_plain_part(part: Any) -> bool:
    """A size's square counts too, as in the index of attention scores. `sympy.simplify` can recurse for ever on one."""
    is_power = isinstance(part, sympy.Pow) and part.base.is_Symbol and part.exp.is_Integer and part.exp > 0
    return bool(is_power) or isinstance(part, _IN_A_PLAIN_INDEX)


@repair(SPEED, "test_attention_patterns_are_loaded_only_for_a_batched_product")
def _attention_patterns_on_demand() -> Patches:
    """Load Inductor's hundred attention patterns only for a graph with a `bmm`, which all of them contain."""
    loading = Switch()

    def run(passes: Callable[..., Any], module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if module.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
            return passes(module, *args, **kwargs)
        with loading.set_to(lambda _, *args, **kwargs: _load_other_patterns(*args, **kwargs)):
            return passes(module, *args, **kwargs)

    yield Wrap(compile_fx, "joint_graph_passes", run)
    yield Wrap(joint_graph, "lazy_init", loading)
    yield Wrap(fuse_attention, "_sfdp_init", _loading_attention)


_loading_attention = Switch()
_load_patterns = inspect.unwrap(joint_graph.lazy_init)  # without its cache, so that torch's next call still loads all


@init_once_fakemode
@functools.wraps(_load_patterns)
def _load_other_patterns(*args: Any, **kwargs: Any) -> None:
    with _loading_attention.set_to(lambda *_: None):
        _load_patterns(*args, **kwargs)
