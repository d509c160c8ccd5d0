"""Tracing a repeated layer once.

The first call of a layer is traced as usual, and recorded as a template. A later call of a similar module is not traced
if all that the first one read has the same value in it. The template's nodes are then copied, and its guards are
installed again on the later layer, so the graph and the guards are what a trace would have given.

| File | Job |
|---|---|
| `hooks.py`, `census.py` | Where Dynamo is intercepted, and which modules are tried |
| `recording.py` | Watching one call, and giving up at anything that could not be repeated |
| `reach.py`, `tensors.py` | Working out afterwards what it could read, and which tensors it used |
| `template.py` | What is kept of it |
| `replay.py` | Matching a later call against a template, and copying the nodes |
| `anchors.py` | The guards below a module or an argument, checked and bound for another |
| `stand_ins.py`, `operations.py` | Objects such as a KV cache, whose own code is traced again for each layer |
| `lookups.py` | A cache for the results of a slow `__getattribute__` |
| `changes.py` | What the traced code has changed in the caller's objects |
| `paths.py`, `structures.py`, `fake_copies.py` | Dynamo's sources, its variables, and fake tensors |
"""
