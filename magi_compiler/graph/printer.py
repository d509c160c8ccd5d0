"""A graph as Python source. The same text runs the glue, runs an uncompiled piece and names a piece."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from magi_compiler._torch import regions, triton
from magi_compiler.graph import launches, nodes
from magi_compiler.naming.literals import try_source


@dataclass(frozen=True)
class Inline:
    """A callee that is printed as `template.format(*arguments)`."""

    template: str
    indent: int = 0  # +1 opens a block and -1 closes one
    __name__ = "inline"

    def __call__(self, *args: Any) -> None:
        raise NotImplementedError("only printed")


@dataclass(frozen=True)
class Boxed:
    """A global function that takes its arguments in a list, which then holds the only reference to a dead value."""

    name: str
    __name__ = "boxed"

    def __call__(self, *args: Any) -> None:
        raise NotImplementedError("only printed")


@dataclass(frozen=True, eq=False)
class Constant:
    """Carries any object as a callee. With no arguments the node is the object; with some, its call."""

    value: Any
    __name__ = "constant"

    def __call__(self) -> Any:
        return self.value


def print_graph(graph: Graph, boxed: bool) -> tuple[str, dict[str, Any]]:
    """The source of `run`, and the objects behind its global names. Names follow from position alone."""
    return _Printer(graph).print(boxed)


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
        self.objects: dict[int, tuple[str, Any]] = {}
        self.dying: dict[Node, list[str]] = defaultdict(list)
        last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for source, user in last_use.items():
            self.dying[user].append(self.names[source])

    def print(self, boxed: bool) -> tuple[str, dict[str, Any]]:
        inputs = "".join(f"{self.names[node]}, " for node in self.graph.nodes if node.op == "placeholder")
        lines = [f"def run({'args' if boxed else inputs}):"]
        if boxed and inputs:
            lines += [f"    {inputs}= args", "    args.clear()"]
        depth = 1
        for node in self.graph.nodes:
            if node.op != "placeholder":
                lines += ["    " * depth + line for line in self._statements(node)]
                depth += node.target.indent if isinstance(node.target, Inline) else 0
        return "\n".join(lines) + "\n", dict(self.objects.values())

    def _statements(self, node: Node) -> list[str]:
        if node.op == "output":
            return [f"return {self._argument(node.args[0])}"]
        free = [f"del {', '.join(self.dying[node])}"] if self.dying[node] else []
        result = f"{self.names[node]} = " if node.users else ""
        if isinstance(node.target, Boxed):
            return [f"args = {self._argument(list(node.args))}", *free, f"{result}{node.target.name}(args)"]
        if isinstance(node.target, Inline) and node.target.indent:
            return [self._expression(node)]
        return [result + self._expression(node), *free]

    def _expression(self, node: Node) -> str:
        if isinstance(node.target, Constant) and not node.args:
            return self._object(node.target.value)
        arguments = [self._argument(each) for each in node.args]
        if isinstance(node.target, Inline):
            return node.target.template.format(*arguments)
        if node.target is operator.getitem:
            return "{}[{}]".format(*arguments)
        target = node.target.value if isinstance(node.target, Constant) else node.target
        callee = f"{arguments.pop(0)}.{target}" if node.op == "call_method" else self._object(regions.for_eager(target))
        keywords = launches.portable(dict(node.kwargs)) if nodes.name_of(node) == triton.LAUNCH else node.kwargs
        arguments += [f"{name}={self._argument(each)}" for name, each in keywords.items()]
        return f"{callee}({', '.join(arguments)})"

    def _argument(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if (source := try_source(value)) is not None:
            return source
        if isinstance(value, slice):
            return f"slice{self._argument((value.start, value.stop, value.step))}"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._argument(k)}: {self._argument(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._argument, value))}]"
        if isinstance(value, tuple):
            items = f"({''.join(f'{self._argument(item)}, ' for item in value)})"
            return self._object(type(value)) + items if hasattr(value, "_fields") else items
        return self._object(value)

    def _object(self, value: Any) -> str:
        return self.objects.setdefault(id(value), (f"g{len(self.objects)}", value))[0]
