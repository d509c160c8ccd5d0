"""What all kernels share: the headers, and the calls of ATen and oneDNN that ours compete with."""
