"""The signature of a user's function, on any release of Python."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    _OPTIONS: dict[str, Any] = {"annotation_format": annotationlib.Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, tolerating builtins and (on Python 3.14+) annotations that name undefined types."""
    try:
        return inspect.signature(function, **_OPTIONS)
    except ValueError:  # a builtin may declare none
        return inspect.signature(lambda *args, **kwargs: None)
