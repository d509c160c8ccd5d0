"""Keeping Python's collector of cycles away from the import of the compiler, which makes half a million objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from magi_compiler._torch.patches import undone


@contextmanager
def uncollected() -> Iterator[None]:
    """What the block makes is there to stay, so it joins the oldest generation without being looked at."""
    with undone(gc.enable if gc.isenabled() else lambda: None):
        gc.disable()
        yield
        if not gc.get_freeze_count():  # or this would thaw what the user has frozen
            gc.freeze()
            gc.unfreeze()
