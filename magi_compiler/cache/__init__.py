"""The cache: how programs are keyed, found and stored.

`ingredients`, `program_cache` and `lookup` deal in programs. The rest deals in bytes and strings, and imports no torch.
"""
