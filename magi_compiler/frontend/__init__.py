"""The front end: the wrappers that decorating puts in place, and how each call through them runs."""
