"""Backends compile pieces. This module loads their artifacts, and imports a backend only when it is needed."""

import importlib

from magi_compiler.backends.protocol import Backend
from magi_compiler.config import CompileConfig
from magi_compiler.errors import ConfigError, suggest
from magi_compiler.runtime import loaders
from magi_compiler.runtime.loaders import PieceFunction
from magi_compiler.runtime.program import Artifact, Malformed
from magi_compiler.runtime.tuning import Tuner

_BACKENDS = {"inductor": "InductorBackend", "eager": "EagerBackend"}


def check_name(name: str) -> None:
    if name not in _BACKENDS:
        raise ConfigError(f"There is no backend {name!r}.{suggest(name, _BACKENDS)} Backends: {', '.join(_BACKENDS)}.")


def backend_for(config: CompileConfig) -> Backend:
    check_name(config.backend)
    module = importlib.import_module(f"{__name__}.{config.backend}")
    return getattr(module, _BACKENDS[config.backend])(config)  # type: ignore[no-any-return]


def load(artifact: Artifact, tuner: Tuner) -> PieceFunction:
    if artifact.loader == "script":
        return loaders.load_script(artifact)
    if artifact.loader == "wrapper":
        return loaders.load_wrapper(artifact, tuner)
    if artifact.loader == "autograd":
        from magi_compiler.backends.general import load_general

        return load_general(artifact)
    raise Malformed
