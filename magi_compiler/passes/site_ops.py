"""The ops by which a pass asks for a call site: a matmul, attention or convolution whose kernel is autotuned.

Inductor leaves calls of these ops as they are, and our lowering of its output turns each into a site.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph

from magi_compiler._torch import fx, shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.kernels.sites import site_class

NAMESPACE = "magi_compiler"
_kinds: dict[Any, str] = {}  # by op


@functools.cache
def _library() -> Any:
    return torch.library.Library(NAMESPACE, "FRAGMENT")


@functools.cache
def site_op(kind: str) -> Any:
    """The op to call in a graph. Its arguments are those of the site's schema."""
    site: Any = site_class(kind)
    _library().define(kind + site.schema)
    _library().impl(kind, site.meta, "Meta")
    op = getattr(getattr(torch.ops, NAMESPACE), kind).default
    _kinds[op] = kind
    return op


def may_have_sites(graph: Graph) -> bool:
    """Whether a piece may use any call site: only if its values are plain, and it takes no derivatives."""
    given = {storage for node in graph.find_nodes(op="placeholder") for storage in storages_of(node)}
    values = nodes.tensors_in(list(map(nodes.value_of, graph.nodes)))
    return has_plain_values(graph) and all(shapes.storage_id(each) in given for each in values if each.requires_grad)


def has_plain_values(graph: Graph) -> bool:
    """Whether the graph has no forward-mode AD and no op like `x.t_()`, whose effects its fake tensors do not show."""
    return not any(
        effects_of(node).changes_metadata or (node.op == "call_function" and nodes.name_of(node) in fx.DUAL_LEVEL)
        for node in graph.nodes
    )


def operations_in(graph: Graph) -> list[type]:
    """The operations of the graph's sites, whose kernels must be built."""
    kinds = (_kinds.get(node.target) for node in graph.nodes if node.op == "call_function")
    return list(dict.fromkeys(site_class(kind).operation for kind in kinds if kind is not None))
