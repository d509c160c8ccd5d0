"""Which ops cut the graph."""

from collections.abc import Iterable
from typing import Any

from magi_compiler._torch import library
from magi_compiler.errors import ConfigError, suggest


def declared_ops() -> dict[str, dict[str, Any]]:
    """The ops that `magi_register_custom_op` made, with the options that it was given."""
    found = {name: getattr(library.definition_of(name), "declaration", None) for name in library.defined_op_names()}
    return {name: declaration for name, declaration in found.items() if declaration is not None}


def boundary_names(splitting_ops: Iterable[str]) -> set[str]:
    """The qualified names of all the ops at which to cut, as registered now."""
    declared = {name for name, declaration in declared_ops().items() if declaration["is_subgraph_boundary"]}
    return declared | set(map(_qualified, splitting_ops))


def _qualified(spelling: str) -> str:
    name = "::".join(spelling.strip().removeprefix("torch.ops.").replace("::", ".").split(".")[:2])
    if "::" in name and name.replace("::", "_").isidentifier() and library.op_exists(name):
        return name
    raise ConfigError(
        f"splitting_ops names {spelling!r}, which is not a registered op.{suggest(name, library.op_names())} "
        "Write it as 'namespace::op', and register it before the first call."
    )
