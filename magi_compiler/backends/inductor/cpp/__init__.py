"""Building the C++ kernels that Inductor generates, and our own."""
