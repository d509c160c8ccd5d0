"""The named parts (*ingredients*) of the cache keys of compiled subgraphs (*pieces*) and whole traces (*programs*)."""

import enum
import re
from collections.abc import Mapping, Sequence

import torch

from magi_compiler import backends, cpu
from magi_compiler._torch import state
from magi_compiler.cache import keys
from magi_compiler.cache.keys import Ingredients
from magi_compiler.config import CompileConfig
from magi_compiler.dims import DimSpec
from magi_compiler.fingerprint.behaviour import behaviour
from magi_compiler.fingerprint.literals import try_source
from magi_compiler.passes import manager

# Inductor's matrix templates divide their work for one thread count, and its settings of threads fix one.
_FIXES_THREADS = re.compile(r"max.autotune|threads", re.IGNORECASE)


def _text(value: object) -> str:
    """A setting's value as it appears in a cache key: a literal, an enum member's name, or a fingerprint."""
    if isinstance(value, enum.Enum):
        return value.name
    uuid = getattr(value, "uuid", None)  # how Inductor's custom passes say what they are
    return try_source(value) or f"#{behaviour(value, uuid() if callable(uuid) else None)[:12]}"


def piece_ingredients(config: CompileConfig) -> Ingredients:
    """The parts of a compiled subgraph's cache key other than its graph: machine, versions, settings and passes."""
    settings = {**config.keyed_fields(), **state.compiler_settings()}
    if isinstance(config.inductor_options, dict):
        settings.update(
            {f"inductor_options[{name!r}]": value for name, value in settings.pop("inductor_options").items()}
        )
    machine = keys.machine_ingredients()
    build = f"{torch.__version__} ({torch.version.git_version[:10]}, CUDA {torch.version.cuda})"
    return {
        **keys.with_instruction_sets(machine, cpu.usable(config.cpu_target, keys.instruction_sets(machine))),
        "torch": build,
        **{name: _text(value) for name, value in settings.items()},
        "backend": backends.identity(config.backend),
        **manager.ingredients(config),
        **({"threads": str(torch.get_num_threads())} if _fixes_threads(config, settings) else {}),
    }


def _fixes_threads(config: CompileConfig, settings: Mapping[str, object]) -> bool:
    """Whether compiled code may have the thread count built in, as a registered backend's is assumed to."""
    chosen = (f"{name} {value if isinstance(value, str) else ''}" for name, value in settings.items() if value)
    return not backends.is_built_in(config.backend) or any(map(_FIXES_THREADS.search, chosen))


def program_ingredients(config: CompileConfig, specs: Sequence[DimSpec]) -> Ingredients:
    """The cache key of a whole trace: `piece_ingredients`, plus what tracing bakes in without a guard.

    That is the dynamic dims, whether CUDA is available, and the distributed rank.
    """
    dims = ", ".join(
        f"{'' if spec.named else 'inferred '}{spec.path}{list(spec.dims)}{spec.span or ''}" for spec in specs
    )
    found = {**piece_ingredients(config), "dynamic dims": dims or "none", "CUDA": str(torch.cuda.is_available())}
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found["rank"] = f"{torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
    return found
