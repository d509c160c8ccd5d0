"""Torch's private names, and their differences between versions.

`state`, `library` and `kernels` load neither Dynamo nor Inductor, so a warm start may use them.
"""
