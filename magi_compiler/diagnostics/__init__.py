"""Diagnostics of decorated functions: counters, progress, dumps, and the logs of shapes and of recompiles."""
