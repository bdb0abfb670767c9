"""Defaults that the functions and the command line share. `--help` shows them, so this imports nothing."""

TOLERANCE = 1e-2
TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.10-py3"
