"""Keeping the cache under its size limit.

Readers take an entry's bytes whole and keep no file open, so any entry may go at any time.
"""

import time

from magi_compiler.cache import layout
from magi_compiler.cache.store import TEMPORARY_PREFIX, Store

_ABANDONED_AFTER_SECONDS = 3600


def evict(store: Store, max_bytes: int) -> None:
    """Remove the least recently used entries until the cache fits, and the temporary files of killed writers."""
    found = []
    for name, status in store.files():
        if layout.is_entry_name(name):
            found.append((status.st_mtime_ns, name, status.st_size))
        elif f"/{TEMPORARY_PREFIX}" in name and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
            store.remove(name)
    total = sum(size for _, _, size in found)
    for _, name, size in sorted(found):
        if total <= max_bytes:
            break
        store.remove(name)
        total -= size
