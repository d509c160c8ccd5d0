"""Rewrites of a graph before a backend sees it, both ours and the ones that users register."""
