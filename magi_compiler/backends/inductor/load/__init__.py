"""Making a stored piece callable, starting from `piece.py`. Only `torch_loader` imports Inductor."""
