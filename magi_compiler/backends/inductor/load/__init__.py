"""Making a stored piece callable. Only `torch_loader` imports Inductor."""
