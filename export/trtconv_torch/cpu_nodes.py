"""Runs one of our ONNX nodes on NumPy arrays, for trtconv's CPU runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtconv.arrays import Array
from trtconv.operators.spec import Operator
from trtconv_torch.calls import Call


def run_node(operator: Operator, inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> list[Array]:
    tensors = [
        None if array is None else torch.from_numpy(array if array.flags.writeable else array.copy())
        for array in inputs
    ]
    with torch.no_grad():
        return [output.contiguous().numpy() for output in Call(operator, tensors, attributes).run_reference()]


def grid_sample(image: Array, grid: Array, attributes: Mapping[str, Any]) -> Array:
    """ONNX's node, for inputs that are not finite."""
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode := attributes.get("mode", "linear"), mode)
    options = mode, attributes.get("padding_mode", "zeros"), bool(attributes.get("align_corners"))
    result = torch.nn.functional.grid_sample(torch.tensor(image).float(), torch.tensor(grid).float(), *options)
    return result.numpy().astype(image.dtype)
