"""The folder that `magi-compiler run` puts on `PYTHONPATH`. It must hold nothing but `sitecustomize`."""
