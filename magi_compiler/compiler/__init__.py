"""Compiling a call that no variant fits (a miss). Start at `driver.py`, which calls each stage in turn."""
