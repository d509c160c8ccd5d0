"""Deciding whether the code being traced is the user's, and whether a graph break is acceptable there.

A few of Dynamo's departures from Python change no result in a working library, and a break at each would slow down real
models. They cause a graph break only in the user's own code.
"""

import types
from contextlib import AbstractContextManager

from magi_compiler._torch import versions
from magi_compiler._torch.undo import assigned


class _Breaks:
    are_accepted = False


def accepting_breaks(are_accepted: bool) -> AbstractContextManager[None]:
    return assigned(_Breaks, "are_accepted", are_accepted)


def is_users(code: types.CodeType) -> bool:
    """Whether the code belongs to neither Python nor an installed package."""
    return not (versions.is_installed_file(code.co_filename) or versions.is_versioned_file(code.co_filename))


def prefers_break(code: types.CodeType) -> bool:
    """Whether to break at a difference that is too slight to refuse a target that must be one graph."""
    return _Breaks.are_accepted and is_users(code)
