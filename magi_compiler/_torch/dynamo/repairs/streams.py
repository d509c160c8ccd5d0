"""Breaking the graph where code uses a CUDA stream or event. A piece would lose which stream its ops were to run on.

The parts around the break then run on whichever stream is current, as eager code does.
"""

from typing import Any

import torch
from torch._dynamo import graph_bytecode_inputs, output_graph, source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import streams
from torch._dynamo.variables.builder import VariableBuilder

from magi_compiler._torch.dynamo.breaks import break_graph

_VARIABLES = (streams.StreamContextVariable, streams.StreamVariable, streams.EventVariable)
_CAUSE = "It uses a stream or an event"


def _pushed(original: Any, frame: Any, variable: Any) -> None:
    if issubclass(type(variable), _VARIABLES):
        break_graph(_CAUSE)
    original(frame, variable)


def _built(original: Any, builder: Any, value: Any) -> Any:
    """Break at a stream or an event that the code reads, but not where Dynamo reads the current stream for itself."""
    if issubclass(type(value), torch.Stream | torch.Event) and type(builder.source) is not source.CurrentStreamSource:
        break_graph(_CAUSE)
    return original(builder, value)


def _has_other_objects(original: Any) -> bool:
    """Ignore the current stream, which our graphs never use. From 2.13 the bytecode would import Dynamo for it."""
    has_stream = hasattr(graph_bytecode_inputs, "CURRENT_STREAM_INDEX")
    return original() and len(graph_bytecode_inputs.index_to_bytecode_constructor) > has_stream  # type: ignore[no-any-return]


def repairs() -> list[tuple[Any, str, Any]]:
    found: list[tuple[Any, str, Any]] = [
        (InstructionTranslatorBase, "push", _pushed),
        (VariableBuilder, "_wrap", _built),
        (output_graph, "has_user_objects", _has_other_objects),
    ]
    return found if torch.accelerator.is_available() else []
