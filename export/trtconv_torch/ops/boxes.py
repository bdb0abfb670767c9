"""Non-maximum suppression of upright boxes, rotated boxes and centres."""

import torch
from torch import Tensor

from trtconv.errors import located
from trtconv.operators.shapes import require, require_rank, require_shape
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import as_indices


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float | Tensor,
    labels: Tensor | None = None,
    *,
    score_threshold: float | Tensor | None = None,
    pre_max: int | None = None,
    post_max: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `nms`, for each image of `boxes` [B, N, columns] and each class of `scores` [B, C, N].

    Gives the kept indices as int32 [B, C, post_max or pre_max or N], which end in -1, and their counts [B, C]. No shape
    depends on the data, so nothing waits for the GPU.
    """
    with located("nms"):
        require(isinstance(threshold, Tensor) or threshold >= 0, f"the threshold is {threshold}, but must be 0 or more")
        for name, limit in (("pre_max", pre_max), ("post_max", post_max)):
            require(limit is None or limit >= 1, f"{name} is {limit}, but must be at least 1, or None")
        labels = None if labels is None else as_indices("labels", labels)
    thresholds = (None if each is None else _listed(each, boxes) for each in (threshold, score_threshold))
    limits = {"pre_max": int(pre_max or 0), "post_max": int(post_max or 0)}
    indices, counts = dispatch("nms", boxes.detach(), scores.detach(), *thresholds, labels, **limits)
    return indices, counts


def _listed(number: float | Tensor, boxes: Tensor) -> Tensor:
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    if isinstance(number, Tensor):
        return number.detach().reshape(-1).to(boxes.device, dtype)
    return boxes.new_full((1,), float(number), dtype=dtype)


def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float | Tensor,
    labels: Tensor | None = None,
    *,
    score_threshold: float | Tensor | None = None,
    pre_max: int | None = None,
    post_max: int | None = None,
) -> Tensor:
    """The int64 indices of the boxes that no better, kept box with the same label suppresses, best first.

    A box is (x1, y1, x2, y2) or (x, y, width, height, angle), and suppresses where the IoU is above `threshold`. Or it
    is (x, y), and suppresses where the squared distance is at most that. Of the boxes whose scores are above
    `score_threshold`, the best `pre_max` take part, and at most `post_max` are kept.
    """
    with located("nms"):
        require_rank("boxes", tuple(boxes.shape), 2)
        require_shape("scores", tuple(scores.shape), boxes.shape[:1])
        require_shape("labels", None if labels is None else tuple(labels.shape), boxes.shape[:1])
    indices = padded_nms(
        boxes[None],
        scores[None, None],
        threshold,
        None if labels is None else labels[None],
        score_threshold=score_threshold,
        pre_max=pre_max,
        post_max=post_max,
    )[0][0, 0]
    if pre_max or post_max:  # A trace then knows that no boxes give none.
        indices = indices[: boxes.shape[0]]
    return indices[indices >= 0].long()
