"""The table of activations that an epilogue can apply. plugins/core/activation.h is its twin."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Activation:
    """Its name in the table is also that of its function in torch.nn.functional."""

    op_type: str  # The standard ONNX node.
    # The values that the node's attributes must have. They are ONNX's defaults.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    alpha: float | None = None  # ONNX's default, if the activation takes `alpha`.


NONE = "none"
ACTIVATIONS = {
    "relu": Activation("Relu"),
    "leaky_relu": Activation("LeakyRelu", alpha=0.01),
    "gelu": Activation("Gelu", {"approximate": "none"}),
    "silu": Activation("Swish", {"alpha": 1.0}),
}
