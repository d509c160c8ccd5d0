"""The kernels for a model's heavy operations, and the autotuner that chooses among them by measuring.

`operations` describes each operation, and `cpu/` and `cuda/` have the kernels that compute them.
`registry` offers the kernels that take given operands. Generated code calls the objects in `sites`, which ask
`autotune` for the fastest of those offered.
"""
