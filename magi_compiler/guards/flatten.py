"""Flattening a tree of guards into a list of steps, in which each guarded value is loaded into a register."""

from collections import deque
from collections.abc import Iterator

import torch

from magi_compiler.guards.accessors import BY_KEY
from magi_compiler.guards.steps import GuardStep, Load, LoadModule, TypeIs
from magi_compiler.guards.tree import GuardNode, GuardTree


class FlatTree:
    """A guard tree as two lists of steps: `arguments`, which fail soonest and so run first, and the `rest`.

    Nodes are visited depth first, and each one that is needed gets the next register.
    """

    def __init__(self, tree: GuardTree) -> None:
        self.registers = {root: register for register, root in enumerate(tree.roots)}
        self._waiting: deque[tuple[GuardNode, GuardNode, GuardNode]] = deque()  # each a dict, a key and the item
        self._needed: set[GuardNode] = set()
        for node in reversed(tree.nodes()):
            if node.is_kept or node.checks or not self._needed.isdisjoint(node.children.values()):
                self._needed.add(node)

        function, *arguments = tree.roots
        postponed = [function]
        self.arguments = [step for node in arguments for step in self._steps(node, postponed)]
        self.early = set(self.registers)  # the nodes that have their register after the first part
        self.rest = [step for node in postponed for step in self._steps(node)]  # for the function, models and modules
        for name, node in tree.modules.items():
            if node in self._needed and not node.is_internal:
                self.rest += [LoadModule(name), *self._steps(node)]
        self.rest += self._items_by_key()

    def _steps(self, node: GuardNode, postponed: list[GuardNode] | None = None) -> Iterator[GuardStep]:
        """Yield the guard steps of a node and its descendants. Modules go into `postponed` instead, if it is given."""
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
                yield from self._steps(child, postponed)

    def _items_by_key(self) -> Iterator[GuardStep]:
        """The steps for dict items whose keys are other nodes. They come last, as a key needs its register first."""
        while self._waiting:
            table, key, item = waiting = self._waiting.popleft()
            if key in self.registers:
                yield Load(BY_KEY, self.registers[key]).at(self.registers[table])
                yield from self._steps(item)
            else:  # the key is itself below such an item
                self._waiting.append(waiting)
