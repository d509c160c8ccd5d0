"""The conventions of PEFT, which adds LoRA and other adapters to a model."""

import sys
from typing import Any

from magi_compiler.integrations.base import is_from


def is_model(value: Any) -> bool:
    """Whether the value is PEFT's wrapper, whose `generate()` calls that of `get_base_model()`."""
    return is_from(value, "peft.peft_model")


def adapter_name_attributes() -> tuple[str, ...]:
    """The attributes in which PEFT keeps the active adapter's name. That name varies, but only selects weights."""
    return ("active_adapter", "_active_adapter") if "peft" in sys.modules else ()
