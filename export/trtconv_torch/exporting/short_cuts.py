"""Steps in others' detectors that are harmless, though no trace can prove it. Their code must be the known one."""

from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch import Tensor

from trtconv_torch.internals.hooks import Hook, Intercepted, hooked
from trtconv_torch.recognisers import versions
from trtconv_torch.recognisers.replacement import replacement_in

# By their modules. Each takes the general branch, without the proof of `data_branches.py`.
_FUNCTIONS = {
    # For very many boxes, these suppress class by class.
    "mmcv.ops.nms": ("batched_nms",),
    "torchvision.ops.boxes": ("batched_nms",),
    # Without boxes it gives its argument or a copy, whose attributes are in another order.
    "mmdet.models.dense_heads.base_dense_head": ("_bbox_post_process",),
    # Without proposals, its labels are floats.
    "mmdet.models.dense_heads.rpn_head": ("_bbox_post_process",),
    # For a level without boxes it adds zero times the features, so that they get a gradient.
    "mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor": ("forward",),
    # Without boxes its indices are an empty list. A proof for CenterHead would take all combinations of its heads.
    "pcdet.models.model_utils.model_nms_utils": ("class_agnostic_nms",),
}


def passing_tensors() -> AbstractContextManager[None]:
    """mmdet3d's CenterHead makes an array only for `circle_nms`, whose stand-in takes the tensor."""

    def as_array(convert: Intercepted, tensor: Tensor, **options: Any) -> Any:
        frame = convert.caller
        is_replaced = frame.f_code.co_name == "predict_by_feat" and replacement_in(frame.f_globals.get("circle_nms"))
        return tensor if is_replaced and versions.is_known(frame.f_code) else convert(tensor, **options)

    return hooked({Hook.TENSOR_AS_ARRAY: as_array})


def has_short_cuts(frame: FrameType) -> bool:
    """An edited copy of such a function may branch for another reason."""
    names = _FUNCTIONS.get(frame.f_globals.get("__name__", ""), ())
    return frame.f_code.co_name in names and versions.is_known(frame.f_code)
