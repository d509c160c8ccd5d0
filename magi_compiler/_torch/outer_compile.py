"""Reading `torch.compile`'s global choices, and whether it is tracing now, without importing Dynamo."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from magi_compiler._torch.names import name_in, word_in
from magi_compiler._torch.state import never_traced

_F = TypeVar("_F", bound=Callable[..., Any])
_EVAL_FRAME, _TRANSLATOR = "torch._dynamo.eval_frame", "torch._dynamo.symbolic_convert"
_BACKENDS = "torch._dynamo.backends.registry"
_STANCE = name_in(_EVAL_FRAME, "_stance")
_DEFAULT_BACKEND = name_in(_BACKENDS, "_default_backend", since=(2, 13))
_THREAD_STATE, _CURRENT = name_in(_TRANSLATOR, "tls"), word_in(_TRANSLATOR, "current_tx")
_IS_CONSTANT = word_in("torch._dynamo.decorators", "_dynamo_marked_constant")
_IS_DISABLED = word_in(_EVAL_FRAME, "_torchdynamo_disable")
_PLAIN_OBJECT = name_in("torch._dynamo.variables.user_defined", "UserDefinedObjectVariable")
NEEDS_NO_GUARD = "magi_needs_no_guard"


def stance() -> str:
    """The stance that `torch.compiler.set_stance` has set, such as "force_eager"."""
    found = getattr(sys.modules.get(_EVAL_FRAME), _STANCE, None)
    return "default" if found is None else found.stance


def default_backend() -> Any:
    """The backend that `torch.compiler.set_default_backend` has set, or else "inductor"."""
    return getattr(sys.modules.get(_BACKENDS), _DEFAULT_BACKEND, "inductor")


class OuterTrace(NamedTuple):
    file: str  # of the function at which it started
    is_one_graph: bool


def _outermost_frame() -> Any:
    return getattr(getattr(sys.modules.get(_TRANSLATOR), _THREAD_STATE, None), _CURRENT, None)


def current_trace() -> OuterTrace | None:
    """The trace that Dynamo is making in this thread. An export does not count, as it compiles nothing."""
    frame = _outermost_frame()
    return None if frame is None or frame.export else OuterTrace(frame.f_code.co_filename, frame.one_graph)


def called_at_trace_time(function: _F) -> _F:
    """Decorator that makes Dynamo call a function instead of tracing it, and treat its result as a constant.

    Our own programs get no guard on that result, so it may only choose between ways that give the same answer.
    """
    vars(function).update({_IS_CONSTANT: True, NEEDS_NO_GUARD: True})
    return function


@called_at_trace_time
def self_is_an_object() -> bool:
    """Whether Dynamo takes the `self` of the method that it is tracing for a plain object, and not for a function.

    Before torch 2.13, `isinstance` on the latter is a graph break.
    """
    variable = _outermost_frame().output.current_tx.symbolic_locals["self"].realize()
    return type(variable).__name__ == _PLAIN_OBJECT


def breaks_the_graph(function: _F) -> _F:
    """Decorator that makes Dynamo break the graph at a call of the function, and trace nothing that it calls."""
    vars(function)[_IS_DISABLED] = True
    return never_traced(function)
