"""The default backend. `backend` and `load_call` do not import Inductor, so a warm start may use them."""
