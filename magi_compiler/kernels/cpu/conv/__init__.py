"""Convolutions, direct and by Winograd's algorithm."""
