"""Rewriting a function that has a graph break, so that only the statement with the break runs in Python.

`sources.py` finds the function's syntax tree, `variables.py` says which values pass between its statements, and
`rewrite.py` makes the new code. Nothing here knows of torch.
"""
