"""Defaults that the functions and the command line share. `--help` shows them, so this imports nothing."""


class _Unchosen(float):
    """A default that can be told from the same number when a caller gives it."""


TOLERANCE: float = _Unchosen(1e-2)
# For the relative error of tensors, where TOLERANCE would fail a sound model.
WIDER_TOLERANCES = {"bf16": 5e-2, "int8": 1e-1}
PERCENTILE = 99.99
TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.10-py3"
