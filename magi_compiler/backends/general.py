"""Loading a piece through torch's own loader: for training, tensor subclasses and GPUs. It imports Inductor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch import dynamo, inductor
from magi_compiler.backends import scratch
from magi_compiler.naming.digests import digest
from magi_compiler.runtime import loaders
from magi_compiler.runtime.loaders import PieceFunction
from magi_compiler.runtime.program import Artifact


def source_digest(argument_types: Sequence[str], source: str) -> str:
    return digest(source, *argument_types)


def load_general(artifact: Artifact) -> PieceFunction:
    """The blobs are the kernel libraries, then AOTAutograd's bundle, unless the piece could not be serialised."""
    loaders.load_libraries(artifact.code["libraries"], artifact.blobs)

    def stored_kernel(argument_types: Sequence[str], source: str) -> Callable[..., None]:
        return loaders.kernel(artifact.code["kernels"][source_digest(argument_types, source)])

    if artifact.live:
        function = artifact.live[0]
    else:
        with dynamo.compiling():
            function = inductor.deserialise(artifact.blobs[-1], scratch.new_folder(), stored_kernel)
    return functools.partial(_call, function)


def _call(function: Callable[..., Any], args: list[Any]) -> Any:
    inputs = tuple(args)
    args.clear()
    return function(*inputs)
