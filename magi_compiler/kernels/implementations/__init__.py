"""One file for each kernel. The registry imports every file here, on warm starts too, so keep their imports light."""
