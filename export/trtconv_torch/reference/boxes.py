"""Greedy non-maximum suppression, and the pooling of features in boxes."""

import itertools

import torch
from torch import Tensor

from trtconv.operators.boxes import CENTRE, UPRIGHT
from trtconv.operators.spec import Arguments

_LEAST_AREA = 1e-14
_ROUNDING = 4e-6  # Of a box's area. A smaller intersection cannot be told from none.


def nms(a: Arguments) -> tuple[Tensor, Tensor]:
    images, classes, rows = a.scores.shape
    indices = a.scores.new_full((images, classes, a.post_max or a.pre_max or rows), -1, dtype=torch.int32)
    real = rows if a.count is None else max(int(a.count), 0)
    for image, kind in itertools.product(range(images), range(classes)):
        boxes, scores = a.boxes[image], a.scores[image, kind, :real]
        left = scores.argsort(descending=True, stable=True)
        left = left if a.score_threshold is None else left[scores[left] > a.score_threshold]
        left = left[: a.pre_max or None]
        for place in range(indices.shape[2]):
            if not len(left):
                break
            best, left = left[0], left[1:]
            is_alike = True if a.labels is None else a.labels[image, left] == a.labels[image, best]
            indices[image, kind, place] = best
            left = left[~(_suppresses(boxes[best], boxes[left], a.threshold) & is_alike)]
    return indices, (indices >= 0).sum(2).int()


def _suppresses(box: Tensor, others: Tensor, threshold: Tensor) -> Tensor:
    if len(box) == CENTRE:
        return (others - box).square().sum(1) <= threshold
    overlaps = upright_iou(box, others) if len(box) == UPRIGHT else rotated_iou(box, others)
    return overlaps > threshold.clamp(min=0)


def upright_iou(box: Tensor, others: Tensor) -> Tensor:
    shared = (box[2:].minimum(others[:, 2:]) - box[:2].maximum(others[:, :2])).clamp(min=0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared)


def rotated_iou(box: Tensor, others: Tensor) -> Tensor:
    """Each other's outline is taken into the box's frame, and clamped to the box. It then encloses the intersection.

    This has no special cases, not even for equal boxes or edges on one line.
    """
    (half_width, half_height), cos, sin = box[2:4].abs() / 2, box[4].cos(), box[4].sin()
    dx, dy, _, _, turn = (others - box)[:, :, None].unbind(1)
    along = others[:, 2:3].abs() * box.new_tensor([0.5, -0.5, -0.5, 0.5])  # The corners, anticlockwise.
    across = others[:, 3:4].abs() * box.new_tensor([0.5, 0.5, -0.5, -0.5])
    x = dx * cos + dy * sin + along * turn.cos() - across * turn.sin()
    y = dy * cos - dx * sin + along * turn.sin() + across * turn.cos()
    run, rise, low = x.roll(-1, 1) - x, y.roll(-1, 1) - y, y.clamp(-half_height, half_height)
    high = low.roll(-1, 1)
    start, end = (x + run * ((level - y) / torch.where(rise == 0, 1, rise)).clamp(0, 1) for level in (low, high))
    shared = (_mean_of_clamped(start.minimum(end), start.maximum(end), half_width) * (high - low)).sum(1)
    area, areas = box[2:4].prod().abs(), others[:, 2:4].prod(1).abs()
    smaller = area.minimum(areas)
    shared = shared.minimum(smaller)
    return torch.where((shared > _ROUNDING * area) & (smaller >= _LEAST_AREA), shared / (area + areas - shared), 0)


def _mean_of_clamped(low: Tensor, high: Tensor, limit: Tensor) -> Tensor:
    """Over the numbers from `low` to `high`, each clamped to within `limit` of zero."""
    first, last = low.clamp(-limit, limit), high.clamp(-limit, limit)
    below, above = (first - low).clamp(min=0), (high - last).clamp(min=0)
    length = below + (last - first) + above
    return (first + last) / 2 + (last - first) / 2 * (above - below) / torch.where(length > 0, length, 1)


def roi_align(a: Arguments) -> Tensor:
    """Bilinear sampling is separable, so each box is a product of the map with two matrices."""
    output = a.input.new_zeros(len(a.boxes), a.input.shape[1], a.output_height, a.output_width)
    for row, image in enumerate(a.images[: None if a.count is None else max(int(a.count), 0)].tolist()):
        x1, y1, x2, y2 = box = a.boxes[row] * a.spatial_scale - 0.5 * a.aligned
        if 0 <= image < len(a.input) and box.isfinite().all():
            down = _bin_weights(a, y1, y2, a.output_height, a.input.shape[2])
            output[row] = down @ a.input[image] @ _bin_weights(a, x1, x2, a.output_width, a.input.shape[3]).t()
    return output


def _bin_weights(a: Arguments, low: Tensor, high: Tensor, bins: int, size: int) -> Tensor:
    """[bins, size]. A sample within a cell of the map takes its edge, and one further off is zero."""
    length = (high - low if a.aligned else (high - low).clamp(min=1)) / bins
    samples = a.sampling_ratio or max(int(length.ceil()), 0)
    steps = (torch.arange(bins * samples).to(low).view(bins, samples, 1) + 0.5) / samples
    positions = low + steps * length
    weights = (1 - (positions.clamp(0, size - 1) - torch.arange(size).to(low)).abs()).clamp(min=0)
    return (weights * ((positions >= -1) & (positions <= size))).sum(1) / max(samples, 1)
