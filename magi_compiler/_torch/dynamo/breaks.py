"""Stopping a trace at code that Dynamo would get wrong."""

import traceback

from torch._dynamo import exc
from torch._guards import TracingContext

Stack = traceback.StackSummary


def current_stack() -> Stack:
    """The frames that are being traced, the innermost last."""
    return TracingContext.extract_stack()


def break_graph(cause: str, explanation: str = "", at: Stack | None = None) -> None:
    """Raise a graph break. The statement being traced then runs in Python, and the report gives both texts.

    `at` puts the break at an earlier `current_stack()` instead.
    """
    try:
        exc.unimplemented(gb_type=cause, context="", explanation=explanation, hints=[])
    except exc.Unsupported as error:
        error.real_stack = at or error.real_stack
        raise
