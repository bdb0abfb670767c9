"""Suppression as mmcv, mmdet3d and OpenPCDet call it for 3D boxes."""

from typing import Any

import torch
from torch import Tensor

from trtconv_torch import markers, ops
from trtconv_torch.recognisers.detection import equal_scores
from trtconv_torch.recognisers.tables import compiled, named


def _ties_in_classes(_: Tensor, __: Tensor, scores: Tensor, least: float, *rest: Any, **more: Any) -> str | None:
    return equal_scores(None, scores[:, :-1][scores[:, :-1] > least])


@compiled("ext_module.nms_rotated", fault=equal_scores)
def _rotated(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, labels: Tensor, threshold: float, by_label: bool
) -> Tensor:
    """mmcv's kernels take labels, but never compare them."""
    return ops.nms(dets[:, :5], scores, threshold)


@named("circle_nms", accelerates=False, fault=lambda dets, *_, **__: equal_scores(dets, dets[:, 2]))
def _by_circles(dets: Any, thresh: float, post_max_size: int = 83) -> Tensor:
    """Outside a trace it gets an array on the host, where a kernel would gain nothing."""
    dets = torch.as_tensor(dets)
    return ops.nms(dets[:, :2], dets[:, 2], thresh, post_max=post_max_size)


def _from_above(boxes: Tensor, is_rotated: bool) -> Tensor:
    """Of x, y, z, their three extents, and the heading."""
    centres, extents = boxes[:, :2], boxes[:, 3:5]
    parts = (centres, extents, boxes[:, 6:7]) if is_rotated else (centres - extents / 2, centres + extents / 2)
    return torch.cat(parts, 1)


def _with_a_margin(*_: Any, **__: Any) -> str:
    return "the original only estimates the IoU, and runs only on a GPU"


@named("nms_gpu", fault=_with_a_margin)
def _openpcdet(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **_: Any
) -> tuple[Tensor, None]:
    return ops.nms(_from_above(boxes, True), scores, thresh, pre_max=pre_maxsize), None


@named("nms_normal_gpu", fault=equal_scores)
def _openpcdet_upright(boxes: Tensor, scores: Tensor, thresh: float, **_: Any) -> tuple[Tensor, None]:
    return ops.nms(_from_above(boxes, False), scores, thresh), None


@named("nms3d", fault=_with_a_margin)
def _mmcv(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return ops.nms(_from_above(boxes, True), scores, iou_threshold)


@named("nms3d_normal", fault=equal_scores)
def _mmcv_upright(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return ops.nms(_from_above(boxes, False), scores, iou_threshold)


@named("box3d_multiclass_nms", fault=_ties_in_classes)
def _by_class(
    mlvl_bboxes: Tensor,
    mlvl_bboxes_for_nms: Tensor,
    mlvl_scores: Tensor,
    score_thr: float,
    max_num: int,
    cfg: Any,
    mlvl_dir_scores: Tensor | None = None,
    mlvl_attr_scores: Tensor | None = None,
    mlvl_bboxes2d: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """mmdet3d gives the boxes class by class, unless there are more than `max_num`: then the best, by their scores."""
    low, high, angles = mlvl_bboxes_for_nms.split([2, 2, 1], 1)
    boxes = torch.cat([(low + high) / 2, high - low, angles] if cfg.use_rotate_nms else [low, high], 1)
    scores, most = mlvl_scores[:, :-1].t(), max_num + 1  # With one more, a single class shows that there are too many.
    rows = ops.padded_nms(boxes[None], scores[None], cfg.nms_thr, score_threshold=score_thr, post_max=most)[0][0].long()
    scores = torch.nn.functional.pad(scores, (1, 0)).gather(1, rows + 1).flatten()
    rows, places = rows.flatten(), torch.arange(scores.shape[0], device=scores.device)
    kept = rows >= 0
    with markers.in_fp32():
        merits = torch.where(kept, torch.where(kept.sum() > max_num, scores.float(), -places.float()), -torch.inf)
        best = merits.topk(max_num).indices
    best = best[kept[best]]
    rows, extras = rows[best], (mlvl_dir_scores, mlvl_attr_scores, mlvl_bboxes2d)
    return mlvl_bboxes[rows], scores[best], best // most, *(each[rows] for each in extras if each is not None)
