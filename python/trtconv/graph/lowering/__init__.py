"""Rewrites nodes into forms that a particular TensorRT, or another runtime, reads."""
