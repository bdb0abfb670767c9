"""The box operators of mmcv and mmdet, as torchvision's, which have standard ONNX nodes, or on our kernel."""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trtconv.errors import Error
from trtconv_torch import ops
from trtconv_torch.ops.arguments import Ints, per_axis
from trtconv_torch.recognisers.tables import compiled, function, method, named

_MARGIN = 1e-4  # Of a cell.


def _torchvision() -> Any:
    try:
        importlib.import_module("torchvision")
    except ImportError:
        raise Error("RoIAlign and NMS are exported through torchvision. Install it.") from None
    return torch.ops.torchvision


@function(",rois,output_size,spatial_scale,sampling_ratio,pool_mode,aligned", "RoIAlignFunction")
def _roi_align(input: Tensor, rois: Tensor, size: Ints, scale: float, samples: int, mode: str, aligned: bool) -> Tensor:
    if mode != "avg":
        raise Error("ONNX's RoiAlign takes its maximum in another way than mmcv's. Use pool_mode='avg'.")
    return _torchvision().roi_align(input, rois, scale, *per_axis("output_size", size, 2), max(samples, 0), aligned)


@function(",rois,offset,output_size,spatial_scale,sampling_ratio,gamma", "DeformRoIPoolFunction", accelerates=False)
def _deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor | None, size: Ints, scale: float, samples: int, gamma: float
) -> Tensor:
    """Each bin is a box of its own, which its offset has moved. So the offsets would get no gradient."""
    if offset is None or not offset.shape[-1]:
        return _roi_align(input, rois, size, scale, samples, "avg", True)
    rows, columns = per_axis("output_size", size, 2)
    corner, extent = rois[:, None, 1:3] * scale, (rois[:, None, 3:] - rois[:, None, 1:3]) * scale
    bins = rois.new_tensor([(column / columns, row / rows) for row in range(rows) for column in range(columns)])
    starts = corner + (bins + gamma * offset.flatten(2).transpose(1, 2)) * extent
    lengths = extent / rois.new_tensor([columns, rows])
    if samples <= 0:  # A bin has as many samples as cells, and the rounding of its two ends must not change that.
        cells = lengths.ceil()
        lengths = torch.where(cells > 0, lengths.clamp(cells - 1 + _MARGIN, cells - _MARGIN), lengths)
    boxes = torch.cat([rois[:, None, :1].expand(-1, rows * columns, 1), starts, starts + lengths], 2)
    pooled = _roi_align(input, boxes.flatten(0, 1), 1, 1.0, samples, "avg", True)
    return pooled.reshape(-1, rows, columns, input.shape[1]).permute(0, 3, 1, 2).contiguous()


def equal_scores(_: Any, scores: Any, *rest: Any, **more: Any) -> str | None:
    scores = torch.as_tensor(scores)
    return "of boxes with equal scores, the original takes any first" if len(scores.unique()) < len(scores) else None


@compiled("torchvision.nms")
def _upright(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision's operator has ONNX's own node, and on a CPU is faster than our reference."""
    has_kernel = boxes.is_cuda and boxes.dtype != torch.float64 and boxes.shape[1:] == (4,) and iou_threshold >= 0
    if has_kernel and not torch.compiler.is_exporting():
        return ops.nms(boxes, scores, iou_threshold)
    return _torchvision().nms(boxes, scores, iou_threshold)


@named("_batched_nms_vanilla", fault=equal_scores)
def _by_label(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """What torchvision's `batched_nms` takes for many boxes, in a loop over the labels that it finds."""
    return ops.nms(boxes, scores, iou_threshold, idxs.long())


@function(",scores,iou_threshold,offset,score_threshold,max_num", "NMSop", has_gradient=False)
def _nms(boxes: Tensor, scores: Tensor, overlap: float, offset: int, least: float, most: int) -> Tensor:
    boxes = boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes
    kept = _upright(boxes, scores, float(overlap))
    kept = kept[scores[kept] > least] if least > 0 else kept  # A box suppresses only those of lower scores.
    return kept[:most] if most > 0 else kept


@compiled("roi_align_forward")
def _compiled_roi_align(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    size, mode = (aligned_height, aligned_width), "avg" if pool_mode == 1 else "max"
    return _roi_align(input, rois, size, spatial_scale, sampling_ratio, mode, aligned)


@compiled("deform_roi_pool_forward")
def _compiled_deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    return _deform_roi_pool(input, rois, offset, (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)


@compiled("ext_module.nms")
def _compiled_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return _nms(boxes, scores, iou_threshold, offset, 0, 0)


def _cropping(head: Any, mask_preds: Tensor, *arguments: Any, **keywords: Any) -> str | None:
    settings = keywords["rcnn_test_cfg"] if len(arguments) < 4 else arguments[3]
    is_cropped = mask_preds.is_cpu and settings.mask_thr_binary < 0.5
    return "on a CPU, mmdet crops the rim of a mask, which shows below a threshold of 0.5" if is_cropped else None


@method("FCNMaskHead._predict_by_feat_single", accelerates=False, fault=_cropping)
def _pasted_masks(
    head: Any,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: dict[str, Any],
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> Tensor:
    """All of an image's masks at once. mmdet's own loops over the boxes, and crops each by its values."""
    (x_scale, y_scale), (height, width) = img_meta["scale_factor"], img_meta["ori_shape"][:2]
    if rescale:
        bboxes /= bboxes.new_tensor([x_scale, y_scale] * 2)  # The caller relies on this.
    else:
        height, width = round(height * float(np.float32(y_scale))), round(width * float(np.float32(x_scale)))
    if not head.class_agnostic:
        mask_preds = mask_preds.gather(1, labels[:, None, None, None].expand(-1, 1, *mask_preds.shape[2:]))
    masks = mask_preds if activate_map else mask_preds.sigmoid()
    places = []
    for axis, length in enumerate((width, height)):
        start, extent = bboxes[:, axis, None], bboxes[:, axis + 2, None] - bboxes[:, axis, None]
        centres = torch.arange(length, device=bboxes.device) + 0.5
        middle_or_outside = torch.where((centres - start).abs() <= 1.5, 0.0, 4.0)  # For a box without an extent.
        places.append(torch.where(extent == 0, middle_or_outside, (centres - start) / extent * 2 - 1))
    grid = torch.stack([places[0][:, None].expand(-1, height, -1), places[1][:, :, None].expand(-1, -1, width)], 3)
    pasted = functional.grid_sample(masks.float(), grid, align_corners=False)[:, 0]
    threshold = rcnn_test_cfg.mask_thr_binary
    return pasted >= threshold if threshold >= 0 else (pasted * 255).to(torch.uint8)
