"""The declared options of custom ops: which ops cut the graph, and which backward may recompute."""

from collections.abc import Iterable
from typing import Any

from magi_compiler._torch import library
from magi_compiler.config import CompileConfig
from magi_compiler.errors import ConfigError, suggest


def declared_ops() -> dict[str, dict[str, Any]]:
    """The ops that `magi_register_custom_op` made, with the options that it was given."""
    found = {name: getattr(library.definition_of(name), "declaration", None) for name in library.defined_op_names()}
    return {name: declaration for name, declaration in found.items() if declaration is not None}


def boundary_names(splitting_ops: Iterable[str]) -> set[str]:
    """The qualified names of all the ops at which to cut, as registered now."""
    declared = {name for name, declaration in declared_ops().items() if declaration["is_subgraph_boundary"]}
    return declared | op_names("splitting_ops", splitting_ops)


def op_kinds(config: CompileConfig) -> dict[str, str]:
    """Classify the ops that backward may recompute under a memory budget as "plain", "boundary" or "sensitive"."""
    listed = op_names("custom_compute_sensitive_ops", config.recompute_config.custom_compute_sensitive_ops)
    boundaries = boundary_names(config.splitting_ops)
    kinds = {name: "sensitive" for name in listed if name.startswith("aten::")}
    for name, declaration in declared_ops().items():
        if declaration["is_repeatable"]:
            is_sensitive = declaration["is_compute_sensitive"] or name in listed
            kinds[name] = "sensitive" if is_sensitive else "boundary" if name in boundaries else "plain"
    return kinds


def check_names(config: CompileConfig) -> None:
    """Raise if the config names an unknown op, so that a typo is found before a long trace."""
    op_names("splitting_ops", config.splitting_ops)
    op_names("skip_ops", config.pass_config.skip_ops)
    op_names("custom_compute_sensitive_ops", config.recompute_config.custom_compute_sensitive_ops)


def op_names(setting: str, spellings: Iterable[str]) -> set[str]:
    return {_qualified(setting, spelling) for spelling in spellings}


def _qualified(setting: str, spelling: str) -> str:
    parts = spelling.strip().removeprefix("torch.ops.").replace("::", ".").split(".")
    name = f"aten::{parts[-1]}" if len(parts) == 1 or parts[0] in ("torch", "F") else "::".join(parts[:2])
    if name.replace("::", "_").isidentifier() and library.op_exists(name):
        return name
    raise ConfigError(
        f"{setting} names {spelling!r}, which is not a registered op.{suggest(name, library.op_names())} "
        "Write it as 'namespace::op', and register it before the first call."
    )
