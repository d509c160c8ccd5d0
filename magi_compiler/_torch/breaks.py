"""Stopping a trace at code that Dynamo would get wrong."""

from torch._dynamo import exc


def break_graph(cause: str, explanation: str = "") -> None:
    """Always raises. The statement that is being traced then runs in Python, and the report gives both texts."""
    exc.unimplemented(gb_type=cause, context="", explanation=explanation, hints=[])
