"""The CPU's kernels. The registry imports every file below, on warm starts too, so keep their imports light."""
