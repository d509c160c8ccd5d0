"""Turning stored Inductor code into a function, starting from `piece.py`. Only `torch_loader` imports Inductor."""
