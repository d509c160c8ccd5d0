"""Rewriting a function that has a graph break, so that only the statement with the break runs in Python.

`sources.py` finds the function's syntax tree, `operands.py` takes that statement apart, `variables.py` says which
values pass between statements, and `rewrite.py` makes the new code.
"""
