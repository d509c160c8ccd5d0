"""Comparing a compiled run with an eager one: a whole call for `verify`, and one subgraph for `check_pieces`."""
