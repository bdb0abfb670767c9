"""The operators as functions. docs/operators.md defines them.

On a GPU they run our kernels. On a CPU, and in FP64, they run their references.
"""

from trtconv_torch import library as _library  # noqa: F401  Registers torch.ops.trtconv.
from trtconv_torch.ops.deformable import deform_conv

__all__ = ["deform_conv"]
