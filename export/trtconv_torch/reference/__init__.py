"""One definition of each operator in plain PyTorch. It runs on CPUs, in FP64 anywhere, and in backward passes.

Each function takes the operator's inputs and completed attributes as the fields of one object.
"""

from collections.abc import Callable
from typing import Any

from trtconv.operators.spec import Arguments
from trtconv_torch.reference import deformable

REFERENCES: dict[str, Callable[[Arguments], Any]] = {
    function.__name__: function for function in (deformable.deform_conv,)
}
