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
