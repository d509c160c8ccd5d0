"""Flattening a guard tree into steps, which gives each node that is needed a register."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from magi_compiler.guards.accessors import BY_KEY
from magi_compiler.guards.steps import GuardStep, Load, LoadModule, TypeIs
from magi_compiler.guards.tree import GuardNode, GuardTree


class FlatTree(NamedTuple):
    """A guard tree as two lists of steps. The arguments' come first, because they tell variants apart soonest."""

    arguments: list[GuardStep]
    rest: list[GuardStep]  # for the target's function, models and imported modules
    registers: dict[GuardNode, int]
    early: set[GuardNode]  # the nodes that have their register after the first part


def flatten(tree: GuardTree) -> FlatTree:
    needed: set[GuardNode] = set()
    for node in reversed(tree.nodes()):
        if node.is_kept or node.checks or not needed.isdisjoint(node.children.values()):
            needed.add(node)
    walk = _Walk(needed, {root: register for register, root in enumerate(tree.roots)})
    function, *arguments = tree.roots
    postponed = [function]
    first = [step for node in arguments for step in walk.steps(node, postponed)]
    early = set(walk.registers)
    rest = [step for node in postponed for step in walk.steps(node)]
    for name, node in tree.modules.items():
        if node in needed and not node.is_internal:
            rest += [LoadModule(name), *walk.steps(node)]
    rest += walk.items_by_key()
    return FlatTree(first, rest, walk.registers, early)


class _Walk:
    """Goes through the nodes that are needed, depth first, and gives each the next register."""

    def __init__(self, needed: set[GuardNode], registers: dict[GuardNode, int]) -> None:
        self.registers, self._needed = registers, needed
        self._waiting: deque[tuple[GuardNode, GuardNode, GuardNode]] = deque()  # each a dict, a key and the item

    def steps(self, node: GuardNode, postponed: list[GuardNode] | None = None) -> Iterator[GuardStep]:
        """The checks on a node and below it. If `postponed` is given, models are added to it and not entered."""
        register = self.registers.setdefault(node, len(self.registers))
        if postponed is not None and isinstance(node.value, torch.nn.Module):
            postponed.append(node)
            return
        for check in sorted(node.checks.values(), key=lambda check: not isinstance(check, TypeIs)):
            yield check.at(register)
        for (accessor, key), child in node.children.items():
            if child in self._needed and accessor == BY_KEY:
                self._waiting.append((node, key, child))
            elif child in self._needed:
                yield Load(accessor, key).at(register)
                yield from self.steps(child, postponed)

    def items_by_key(self) -> Iterator[GuardStep]:
        """The steps for dict items whose keys are other nodes. They come last, as a key needs its register first."""
        while self._waiting:
            table, key, item = waiting = self._waiting.popleft()
            if key in self.registers:
                yield Load(BY_KEY, self.registers[key]).at(self.registers[table])
                yield from self.steps(item)
            else:  # the key is itself below such an item
                self._waiting.append(waiting)
