"""TensorRT engines for models with deformable, sparse-mask, 3D and point-cloud convolutions."""

from trtconv.builder import build
from trtconv.comparison.comparer import compare
from trtconv.converter import convert
from trtconv.errors import Error
from trtconv.runtime.engine import Engine

__all__ = ["Engine", "Error", "build", "compare", "convert"]
__version__ = "0.1.0"
