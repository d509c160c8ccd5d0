"""The conventions of PyTorch Lightning."""

from typing import Any

from magi_compiler.integrations.base import is_from

_HOMES = ("lightning.pytorch.core.module", "pytorch_lightning.core.module")
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def steps_of(module: Any) -> list[str]:
    """The step methods that a Lightning module overrides. They log as they compute, and may bypass `forward`."""
    if not any(is_from(module, home) for home in _HOMES):
        return []
    return [name for name in _STEPS if getattr(type(module), name).__module__ not in _HOMES]
