"""Skipping slow steps of Inductor that a piece does not need. The generated code is the same without them."""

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

from magi_compiler._torch.patches import replaced
from magi_compiler._torch.shapes import ROUNDINGS

STRIDES = sys.modules[cpp.stride_at_vec_range.__module__]  # where strides are read; that moved in torch 2.13
_IN_A_PLAIN_INDEX = (sympy.Symbol, sympy.Integer, sympy.Add, sympy.Mul, FloorDiv, ModularIndexing)


@contextmanager
def taken() -> Iterator[None]:
    """Apply the shortcuts during the block. Each patch can go when Inductor is as quick without it."""
    with (
        replaced(STRIDES, "sympy", _SYMPY),
        replaced(compile_fx, "joint_graph_passes", _attention_patterns_on_demand(compile_fx.joint_graph_passes)),
    ):
        yield


def _simplify(index: Any) -> Any:
    """A quicker `sympy.simplify` for reading an index's stride along a loop. A sum of products is only expanded.

    An int that is rounded from a float is treated as a plain symbol, since simplifying inside one can take minutes.
    """
    names = {each: sympy.Dummy(integer=True) for each in index.atoms(*ROUNDINGS)}
    return _simplify_named(index.xreplace(names)).xreplace({name: each for each, name in names.items()})


def _simplify_named(index: Any) -> Any:
    is_plain = all(isinstance(part, _IN_A_PLAIN_INDEX) for part in sympy.preorder_traversal(index))
    return sympy.expand_mul(index) if is_plain else sympy.simplify(index)


_SYMPY = SimpleNamespace(**{**vars(sympy), "simplify": _simplify})


def _attention_patterns_on_demand(passes: Callable[..., Any]) -> Callable[..., Any]:
    """Load Inductor's hundred attention patterns only for a graph with a `bmm`, which all of them contain."""

    def run(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if module.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
            return passes(module, *args, **kwargs)
        with replaced(joint_graph, "lazy_init", _load_other_patterns):
            return passes(module, *args, **kwargs)

    return run


_load_patterns = inspect.unwrap(joint_graph.lazy_init)  # without its cache, so that torch's next call still loads all


@init_once_fakemode
@functools.wraps(_load_patterns)
def _load_other_patterns(*args: Any, **kwargs: Any) -> None:
    with replaced(fuse_attention, "_sfdp_init", lambda *_: None):
        _load_patterns(*args, **kwargs)
