"""Comparing a compiled run with an eager one. `verify` does so for a whole call, and `check_pieces` for a piece."""
