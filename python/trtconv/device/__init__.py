"""The CUDA driver: contexts, streams, arrays and graphs."""
