"""Messages that say why compiled code cannot be cached (*obstacles*). Each names an object and a user's line."""

import re
import traceback
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node

from magi_compiler._torch.dynamo import capturing
from magi_compiler.fingerprint.references import dependency_of
from magi_compiler.graph.split import Split

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_PLACE = re.compile(r", at .+:\d+")


def unnamed_objects(objects: Sequence[Any]) -> list[str]:
    return [f"its graph uses {_label(each)}, which another process cannot find by name" for each in objects]


def _label(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a constant tensor of shape {tuple(value.shape)}"
    return getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"


def located(obstacle: str, split: Split) -> str:
    """Add a source line to a message that has none: that of the node it mentions, or else of the first node."""
    if _PLACE.search(obstacle):
        return obstacle
    nodes = list(split.module.graph.nodes)
    named = (node for node in nodes if any(name in obstacle for name in _names(node, split)))
    if line := next(filter(None, map(_line, named)), None):
        return f"{obstacle}, at {line}"
    line = next(filter(None, map(_line, nodes)), None)
    return f"{obstacle}, in the code around {line}" if line else obstacle


def _names(node: Node, split: Split) -> list[str]:
    if node.op == "get_attr":
        return [f"uses {_label(attrgetter(str(node.target))(split.module))},"]
    if node.op != "call_function":
        return []
    return list(filter(None, [f"uses {_label(node.target)},", dependency_of(node.target)]))


def _line(node: Node) -> str | None:
    frames = _FRAME.findall(node.stack_trace or "")
    return capturing.user_line([traceback.FrameSummary(file, int(line), name) for file, line, name in frames])
