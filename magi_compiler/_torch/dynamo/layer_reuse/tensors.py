"""Recording the tensors that a traced layer receives, makes and returns, so that a *template* of it can be copied."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable
from torch.fx import Node

from magi_compiler._torch import fx
from magi_compiler._torch.dynamo import watch
from magi_compiler._torch.dynamo.layer_reuse import fake_copies, paths
from magi_compiler._torch.dynamo.layer_reuse.fake_copies import Snapshot, snapshot_of
from magi_compiler._torch.dynamo.layer_reuse.paths import Unrepeatable
from magi_compiler._torch.dynamo.layer_reuse.structures import has_node
from magi_compiler._torch.dynamo.layer_reuse.template import Template


def add_tensors(
    template: Template, output: Any, seen: list[Any], retraced_results: list[Any], earlier: list[Snapshot]
) -> None:
    """Record the layer's tensors in the template, or raise `Unrepeatable` if a replay could not reproduce them.

    `earlier` has snapshots of the tensors that passed between the layer and other code, taken at that moment.
    """
    nodes = [step for step in template.steps if isinstance(step, Node)]
    for node in nodes:
        if node.op == "get_attr" or getattr(node.meta.get(watch.OBSERVED), "changes_metadata", False):
            raise Unrepeatable(f"the node {node.name} cannot be copied")
        _keep(template, fake_copies.snapshots_in(node.meta.get(fx.EXAMPLE_VALUE)))

    template.fixed = [each for each in _tensors(seen) if _is_fixed(template, each)]
    received = _tensors([*template.arguments.leaves, *retraced_results, *template.inputs, *template.fixed])
    _keep(template, (snapshot_of(each, output) for each in received))
    for shot in (snapshot_of(each, output) for each in _tensors(template.handed_on())):
        template.whole |= {id(shot.fake), id((shot.base or shot).fake)}

    if not all(fake_copies.are_alike(each, fake_copies.snapshot(each.fake)) for each in earlier):
        raise Unrepeatable("it changes how a tensor is laid out, or whether it needs gradients")
    versions = {id(each.fake): each.version for each in reversed(earlier)}
    outside = {each.proxy.node: each.proxy.node.meta[fx.EXAMPLE_VALUE] for each in received}
    template.written = [node for node, fake in outside.items() if fake._version > versions.get(id(fake), 0)]

    used = [each for node in nodes for each in node.all_input_nodes]
    used += [each.proxy.node for each in template.handed_on() if has_node(each)]
    for node in set(used).difference(nodes, outside):
        if not isinstance(node.meta.get(fx.EXAMPLE_VALUE), torch.SymInt | torch.SymFloat):
            raise Unrepeatable(f"it uses {node.name}, which comes from an unknown place")


def _tensors(variables: list[Any]) -> list[Any]:
    return [each for each in variables if type(each) is TensorVariable]


def _is_fixed(template: Template, variable: Any) -> bool:
    has_own_path = variable.source is not None and not paths.is_below_any(variable.source, template.movable())
    return has_own_path or id(variable) in template.stored


def _keep(template: Template, snapshots: Iterable[Snapshot]) -> None:
    template.snapshots.update({id(each.fake): each for each in snapshots})
