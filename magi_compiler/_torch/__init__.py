"""All use of torch's private names, and their differences between versions.

`state` and `library` load neither Dynamo nor Inductor, so a warm start may use them.
"""
