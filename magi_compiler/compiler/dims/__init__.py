"""Choosing which dims of a call are dynamic."""
