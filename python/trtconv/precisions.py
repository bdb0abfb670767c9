"""The table of precisions. plugins/core/precision.h is its twin. `--help` shows it, so this imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """An arithmetic, by the type in which it stores features and weights. Accumulators are always FP32."""

    dtype: str  # As NumPy, PyTorch and ONNX's schemas name it, except that ONNX says "float" for "float32".
    onnx_type: int
    tensorrt_type: str  # A member of tensorrt.DataType.
    first_tensorrt: int = 8  # The first major version that has it.


PRECISIONS = {
    "fp32": Precision("float32", 1, "FLOAT"),
    "tf32": Precision("float32", 1, "FLOAT"),
    "fp16": Precision("float16", 10, "HALF"),
    "bf16": Precision("bfloat16", 16, "BF16", first_tensorrt=10),
}
# The precision of an engine whose Q/DQ pairs say which layers are in INT8.
INT8 = "int8"
ENGINE_PRECISIONS = (*PRECISIONS, INT8)


def float_precision(name: str) -> str:
    """The arithmetic of an engine's layers that are not quantised."""
    return "fp16" if name == INT8 else name
