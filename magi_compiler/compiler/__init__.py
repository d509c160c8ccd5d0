"""Compiling a call for which no compiled code exists yet (a *miss*). `driver.py` calls each stage in turn.

The result is a *program*: the guards, the compiled *pieces* into which the graph is cut, and the *glue* that calls
them.
"""
