"""The default backend, Inductor. Loading its stored code does not import Inductor, except in `load/torch_loader.py`."""
