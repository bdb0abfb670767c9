"""Decoding and rotated suppression after the network, so that one engine goes from points to final boxes."""

import math

import torch
from torch import Tensor, nn

from samples.centerpoint import model
from samples.demo import Outputs, Sample
from trtconv_torch import ops

LEAST_SCORE, MOST_OVERLAP = 0.1, 0.2
CANDIDATES, MOST_BOXES = 500, 83  # Of each class.
_FROM_ABOVE = [0, 1, 3, 4, 6]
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
        cell = regression.new_tensor([(right - left) / columns, (top - bottom) / rows])
        corners = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(cell) * cell
        offsets, z, sizes, sin, cos = regression[0].flatten(1).t().split([2, 1, 3, 1, 1], 1)
        centres = offsets * cell + (corners + cell.new_tensor([left, bottom]))
        boxes, logits = torch.cat([centres, z, sizes.exp(), torch.atan2(sin, cos)], 1), heatmap.flatten(2)
        kept = ops.padded_nms(
            boxes[None, :, _FROM_ABOVE],
            logits,
            MOST_OVERLAP,
            score_threshold=_LEAST_LOGIT,
            pre_max=CANDIDATES,
            post_max=MOST_BOXES,
        )[0][0]
        cells = kept.clamp(min=0).long()
        scores, labels = logits[0].gather(1, cells).sigmoid(), torch.arange(classes).to(cell)[:, None].expand_as(cells)
        return torch.cat([boxes[cells], scores[..., None], labels[..., None]], 2).flatten(0, 1)[kept.flatten() >= 0]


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
