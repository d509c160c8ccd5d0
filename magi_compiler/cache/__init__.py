"""The cache of compiled code: how traces (*programs*) and compiled subgraphs (*pieces*) are keyed, found and stored.

`ingredients`, `program_cache`, `lookup`, `break_cache` and `summary` work with programs. The other modules work with
bytes and strings, and import no torch.
"""
