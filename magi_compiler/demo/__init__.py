"""`magi-compiler demo`, and the model that it and the benchmarks run."""
