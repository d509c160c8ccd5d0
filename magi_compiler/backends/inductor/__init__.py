"""The default backend, Inductor. `backend` and `load/`, but for `torch_loader`, run without importing Inductor."""
