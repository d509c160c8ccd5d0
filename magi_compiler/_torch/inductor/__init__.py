"""Compiling with AOTAutograd and Inductor. `codegen` drives them, and `repairs/` corrects what they get wrong."""
