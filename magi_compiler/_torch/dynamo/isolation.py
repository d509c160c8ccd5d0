"""Process-wide state that a compile changes, and restores when it ends, fails, or is cut off by a fork."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch._dynamo import convert_frame
from torch.fx import _symbolic_trace

from magi_compiler._torch.undo import undone, undone_in_forks

_MORE_FRAMES = 4000
# What torch sets for the whole process while it traces, by module. Releases differ in which of these they have.
_TRACING_STATE = {
    "torch.compiler": ("_is_compiling_flag",),
    "torch.fx._symbolic_trace": ("_is_fx_tracing_flag", "CURRENT_PATCHER"),
    "torch.fx.graph_module": ("_forward_from_src",),
    "torch.fx.traceback": ("should_preserve_node_meta", "current_meta"),
    "torch.fx.experimental.proxy_tensor": ("CURRENT_DECOMPOSITION_TABLE", "_CURRENT_MAKE_FX_TRACER", "ORIGINAL_ATEN"),
    "torch.utils._python_dispatch": (
        "_is_in_torch_dispatch_mode",
        "_is_in_non_infra_torch_dispatch_mode",
        "_is_in_any_mode_without_ignore_compile_internals",
    ),
}


@contextmanager
def compile_lock() -> Iterator[None]:
    """Exclude other compiles. A child that another thread forks meanwhile starts as if none were under way."""
    with convert_frame.compile_lock:
        scopes = [(vars(sys.modules[home]), names) for home, names in _TRACING_STATE.items() if home in sys.modules]
        before = [(scope, {name: scope[name] for name in names if name in scope}) for scope, names in scopes]

        def abandon() -> None:
            if _symbolic_trace.CURRENT_PATCHER is not None:  # FX replaces methods of nn.Module as it traces
                _symbolic_trace.CURRENT_PATCHER.revert_all_patches()
            for scope, values in before:
                scope.update(values)

        with undone_in_forks(abandon):
            yield


def _free_the_lock() -> None:
    """Reset Dynamo's compile lock in a forked child. This can go when torch does that itself."""
    if not convert_frame.compile_lock._is_owned():  # type: ignore[attr-defined]
        convert_frame.compile_lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_the_lock)


@contextmanager
def deeper_stack() -> Iterator[None]:
    """Raise the recursion limit. Tracing a module takes some forty frames, so the default allows about 25 levels."""
    limit = sys.getrecursionlimit()

    def restore() -> None:
        if sys.getrecursionlimit() == limit + _MORE_FRAMES:  # or else someone has chosen another meanwhile
            sys.setrecursionlimit(limit)

    with undone(restore):
        sys.setrecursionlimit(limit + _MORE_FRAMES)
        yield
