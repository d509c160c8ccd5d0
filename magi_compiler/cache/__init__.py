"""The cache: how programs are keyed, found and stored.

`ingredients`, `program_cache`, `lookup`, `break_cache` and `summary` deal in programs. The other modules deal in bytes
and strings, and import no torch.
"""
