"""Lowering the Python wrapper that Inductor generates into a *plan*: its buffers and steps as data.

`pipeline.py` has the stages in order:

1. `statements.py` takes the statements out of the wrapper's function `call`.
2. `reader.py` makes steps of them, with `call_sites.py` for our kernels and `python_steps.py` for what stays Python.
3. `fewer_views.py` removes needless views from the plan.
4. `runtime/plan_memory.py` decides where each buffer lies.
"""
