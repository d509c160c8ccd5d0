"""Compiling a call that no earlier trace fits (a miss). Start at `driver.py`, which calls each stage in turn."""
