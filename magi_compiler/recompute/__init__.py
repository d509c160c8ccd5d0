"""Choosing which tensors forward saves for backward, and which ones backward recomputes."""
