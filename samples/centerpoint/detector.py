"""Decoding and rotated suppression after the network, so that one engine goes from points to final boxes."""

import math

import torch
from torch import Tensor, nn

from samples.centerpoint import model
from samples.demo import Outputs, Sample
from trtconv_torch import ops

LEAST_SCORE, MOST_OVERLAP = 0.1, 0.2
CANDIDATES, MOST_BOXES = 500, 83  # Of each class.
_LEAST_LOGIT = math.log(LEAST_SCORE / (1 - LEAST_SCORE))


class Detector(nn.Module):
    def __init__(self, network: model.CenterPoint) -> None:
        super().__init__()
        self.network = network

    def forward(self, points: Tensor, count: Tensor) -> dict[str, Tensor]:
        maps = self.network(points, count)
        return maps | {"detections": self.decode(maps["heatmap"], maps["boxes"])}

    def decode(self, heatmap: Tensor, regression: Tensor) -> Tensor:
        """A row for each box: x, y, z, its length, width and height, its heading, its score and its class."""
        classes, rows, columns = heatmap.shape[1:]
        left, bottom, _, right, top, _ = self.network.point_range
        dx, dy, z, *sizes, sin, cos = regression[0]
        x = left + (torch.arange(columns).to(dx) + dx) * ((right - left) / columns)
        y = bottom + (torch.arange(rows).to(dy)[:, None] + dy) * ((top - bottom) / rows)
        length, width, height = (each.exp() for each in sizes)
        heading = torch.atan2(sin, cos)
        logits = heatmap.flatten(2)
        kept, _ = ops.padded_nms(
            torch.stack([x, y, length, width, heading], 2).view(1, -1, 5),
            logits,
            MOST_OVERLAP,
            score_threshold=_LEAST_LOGIT,
            pre_max=CANDIDATES,
            post_max=MOST_BOXES,
        )
        cells = kept[0].clamp(min=0).long()
        boxes = torch.stack([x, y, z, length, width, height, heading], 2).view(-1, 7)[cells]
        scores, labels = logits[0].gather(1, cells).sigmoid(), torch.arange(classes).to(z)[:, None].expand_as(cells)
        return torch.cat([boxes, scores[..., None], labels[..., None]], 2).flatten(0, 1)[kept.flatten() >= 0]


def sample(rows: int = 350_000, reach: float = 54) -> Sample:
    """`model.sample` is the same network without the decoding."""
    plain = model.sample(rows, reach)
    assert isinstance(plain.model, model.CenterPoint)
    detector = Detector(plain.model).eval()
    with torch.no_grad():  # The weights are random, so this is what keeps boxes out of empty cells.
        empty = plain.model(plain.inputs["points"][:1], torch.zeros(1, dtype=torch.int32))["heatmap"]
        plain.model.heads["heatmap"].get_parameter("bias").sub_(empty.amax((0, 2, 3)) - _LEAST_LOGIT + 0.1)

    def expect(inputs: Outputs, found: Outputs) -> Outputs:
        """Rounding reorders close scores, so the boxes are held against the maps from which they were made."""
        maps = (torch.as_tensor(found[name]).float() for name in ("heatmap", "boxes"))
        return plain.model(*inputs.values()) | {"detections": detector.decode(*maps)}

    return Sample("centerpoint-boxes", detector, plain.inputs, expect=expect)
