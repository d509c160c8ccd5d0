"""The on-disk cache. It deals in bytes and strings, and imports no torch."""
