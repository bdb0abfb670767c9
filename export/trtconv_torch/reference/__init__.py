"""One definition of each operator in plain PyTorch. It runs on CPUs, in FP64 anywhere, and in backward passes.

Each function bears its operator's name, and takes the inputs and the completed attributes as the fields of one object.
"""

from collections.abc import Callable
from typing import Any

from trtconv.operators import OPERATORS
from trtconv.operators.spec import Arguments
from trtconv_torch.reference import (
    attention,
    boxes,
    cameras,
    deformable,
    int8,
    integers,
    masked,
    points,
    serialised,
    sparse,
    volumetric,
)

_FUNCTIONS = {
    name: value
    for family in (
        deformable,
        attention,
        masked,
        volumetric,
        sparse,
        points,
        serialised,
        integers,
        boxes,
        cameras,
        int8,
    )
    for name, value in vars(family).items()
}
REFERENCES: dict[str, Callable[[Arguments], Any]] = {operator.name: _FUNCTIONS[operator.name] for operator in OPERATORS}
