"""The kernels for matrix products and convolutions, and choosing among them by measuring."""
