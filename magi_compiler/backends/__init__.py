"""Finding backends by name. A backend compiles pieces: the parts into which a traced graph is cut."""

import inspect
from typing import Any

from magi_compiler.backends.eager import EagerBackend
from magi_compiler.backends.inductor.backend import InductorBackend
from magi_compiler.backends.protocol import Backend
from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError, ConfigError, MagiError, suggest
from magi_compiler.fingerprint.behaviour import behaviour
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.runtime.functions import PieceFunction, taking_list
from magi_compiler.runtime.program import Artifact

ENTRY_POINTS = "magi_compiler.backends"
_BUILT_IN: dict[str, type[Backend]] = {"inductor": InductorBackend, "eager": EagerBackend}
_registered: dict[str, type[Backend]] = {}


def register_backend(name: str, backend: type[Backend] | None = None) -> Any:
    """Make a subclass of `Backend` available as `config.backend = name`. Without the class, this is a decorator."""
    if not isinstance(name, str) or not name.strip() or name in _BUILT_IN:
        raise ConfigError(f"A backend cannot be named {name!r}. Give a string other than {' and '.join(_BUILT_IN)}.")
    if backend is None:
        return lambda backend: register_backend(name, backend)
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ConfigError(f"The backend {name!r} is {backend!r}. Give a subclass of magi_compiler.Backend.")
    if inspect.isabstract(backend):
        missing = " and ".join(sorted(backend.__abstractmethods__))
        raise ConfigError(f"The backend {name!r} lacks {missing}. Define compile, save and load.")
    _registered[name] = backend
    return backend


def forget(name: str) -> None:
    del _registered[name]


def find(name: str) -> type[Backend]:
    if name not in _BUILT_IN and name not in _registered:
        _load_entry_point(name)
    return _BUILT_IN.get(name) or _registered[name]


def exists(name: str) -> bool:
    if name in _BUILT_IN or name in _registered:
        return True
    from importlib.metadata import entry_points

    return name in entry_points(group=ENTRY_POINTS).names


def _load_entry_point(name: str) -> None:
    from importlib.metadata import entry_points

    offered = entry_points(group=ENTRY_POINTS)
    if name not in offered.names:
        known = sorted({*_BUILT_IN, *_registered, *offered.names})
        raise ConfigError(f"There is no backend {name!r}.{suggest(name, known)} Backends: {', '.join(known)}.")
    try:
        backend = offered[name].load()
    except Exception as error:  # another package's import may raise anything
        raise ConfigError(
            f"The backend {name!r} cannot be loaded from {offered[name].value}: {error}. Reinstall its package."
        ) from error
    register_backend(name, backend)


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def identity(name: str) -> str:
    """The backend's part of the cache key: its name, and for a registered one, a digest of its code and version."""
    return repr(name) if name in _BUILT_IN else f"{name!r} #{behaviour(find(name), find(name).version)[:12]}"


def save(backend: Backend, compiled: Any) -> Artifact:
    saved = backend.save(compiled)
    if not isinstance(saved, bytes | Artifact):
        raise CompileError(f"{type(backend).__name__}.save returned a {type(saved).__name__}. Return bytes.")
    return Artifact({"is_bytes": True}, [saved]) if isinstance(saved, bytes) else saved


def load(artifact: Artifact, config: CompileConfig, tuner: Tuner) -> PieceFunction:
    backend = find(artifact.backend)(config, tuner)
    try:
        function = backend.load(artifact.blobs[0] if artifact.code.get("is_bytes") else artifact)
    except MagiError:
        raise
    except Exception as error:
        raise CompileError(
            f"The backend {artifact.backend!r} could not load a piece: {type(error).__name__}: {error}\n"
            "Set backend='eager' to run the same pieces uncompiled."
        ) from error
    return function if backend.takes_list else taking_list(function)
