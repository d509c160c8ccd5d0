"""Flattening a guard tree into steps, which gives each node that is needed a register."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from magi_compiler.guards.steps import GuardStep, Load, LoadModule, TypeIs
from magi_compiler.guards.tree import GuardNode, GuardTree


class FlatTree(NamedTuple):
    """The steps come in two parts. The arguments are first, because they tell variants apart soonest."""

    arguments: list[GuardStep]
    rest: list[GuardStep]  # for the target's function, models and imported modules
    registers: dict[GuardNode, int]
    early: set[GuardNode]  # the nodes that have their register after the first part


def flatten(tree: GuardTree) -> FlatTree:
    needed: set[GuardNode] = set()
    for node in reversed(tree.nodes()):
        if node.is_kept or node.checks or not needed.isdisjoint(node.children.values()):
            needed.add(node)
    registers = {root: register for register, root in enumerate(tree.roots)}
    function, *arguments = tree.roots
    postponed = [function]
    first = [step for node in arguments for step in _steps(node, needed, registers, postponed)]
    early = set(registers)
    rest = [step for node in postponed for step in _steps(node, needed, registers)]
    for name, node in tree.modules.items():
        if node in needed and not node.is_internal:
            rest += [LoadModule(name), *_steps(node, needed, registers)]
    return FlatTree(first, rest, registers, early)


def _steps(
    node: GuardNode, needed: set[GuardNode], registers: dict[GuardNode, int], postponed: list[GuardNode] | None = None
) -> Iterator[GuardStep]:
    """The checks on a node and below it. If `postponed` is given, models are added to it instead of being entered."""
    register = registers.setdefault(node, len(registers))
    if postponed is not None and isinstance(node.value, torch.nn.Module):
        postponed.append(node)
        return
    for check in sorted(node.checks.values(), key=lambda check: not isinstance(check, TypeIs)):
        yield check.at(register)
    for (accessor, key), child in node.children.items():
        if child in needed:
            yield Load(accessor, key).at(register)
            yield from _steps(child, needed, registers, postponed)
