"""Diagnostics of a running target: counters, progress, dumps, and the logs of shapes and misses."""
