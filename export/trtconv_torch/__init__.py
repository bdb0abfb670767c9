"""trtconv for PyTorch: the operators, their layers, and the exporter."""

from trtconv_torch import nn, ops
from trtconv_torch.exporting.exporter import export

__all__ = ["export", "nn", "ops"]
