"""The locks, patches and backend session that are held from the start of a trace until its code has been saved."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from magi_compiler import backends
from magi_compiler._torch.dynamo import capturing
from magi_compiler.backends.inductor.backend import InductorBackend
from magi_compiler.backends.protocol import Backend
from magi_compiler.compiler.miss import CompileContext
from magi_compiler.errors import CompileError, MagiError
from magi_compiler.ops import registry
from magi_compiler.runtime import garbage


@contextmanager
def compiling(context: CompileContext, arguments: Iterable[Any], afterwards: ExitStack) -> Iterator[Backend]:
    """Lock out other compiles and yield the backend. An internal error becomes a `CompileError`, for `on_error`.

    The compile's garbage is collected when `afterwards` is closed.
    """
    for name in registry.declared_ops():
        context.dependencies[name]  # taken before tracing runs fake functions, which may change what they refer to
    try:
        with capturing.compiling(), garbage.uncollected():  # a backend imports its compiler here
            backend = backends.find(context.config.backend)(context.config, context.cache.tuner)
            backends_session = backend.session()
        with capturing.compile_session():
            afterwards.enter_context(garbage.collected_once())
            registry.check_names(context.config)
            with backends_session:
                if isinstance(backend, InductorBackend):
                    backend.compiler.start_matrix_kernels(arguments)
                yield backend
    except (MagiError, Warning):
        raise
    except Exception as error:
        raise CompileError(
            f"magi_compiler failed while compiling {context.cache.tag}: {type(error).__name__}: {error}\n"
            "Please report this. Meanwhile, on_error='eager' runs the target uncompiled."
        ) from error
