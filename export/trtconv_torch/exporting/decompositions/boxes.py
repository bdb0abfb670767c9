"""torchvision's suppression, as ONNX's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def of_torchvision() -> list[tuple[Any, Callable[..., Any]]]:
    """Its operators exist only once it has been imported."""
    return [(torch.ops.torchvision.nms.default, _nms)] if hasattr(torch.ops.torchvision, "nms") else []


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """ONNX would swap the corners of an inverted box, which here overlaps none. It gives NaN scores no order."""
    low, high = boxes.float().split(2, 1)
    boxes, scores = torch.cat([low, high.maximum(low)], 1), torch.where(scores.isnan(), torch.inf, scores.float())
    return torch.ops.torchvision.nms(boxes, scores, threshold)
