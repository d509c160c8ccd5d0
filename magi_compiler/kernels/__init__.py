"""The kernels for a model's heavy operations, and the autotuner that chooses among them by measuring.

`operations` says what there is to compute, and `cpu/` has a file for each kernel that computes it.
`registry` offers the kernels that take given operands. Generated code calls the objects in `sites`, which ask
`autotune` for the fastest of those offered.
"""
