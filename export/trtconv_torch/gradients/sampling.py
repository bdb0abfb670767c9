"""The gradients of deformable attention, deformable sampling and direct max pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.operators.spec import Arguments
from trtconv_torch.gradients.launching import Gradients, dense, launch, positions_for, sums_like


def _softmax_scratch(a: Arguments, weights: Tensor) -> Tensor | None:
    return torch.empty_like(weights, dtype=torch.float32) if a.softmax else None


def deform_attention(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    value = dense(a.value)
    locations, weights = (dense(positions_for(value, tensor)) for tensor in (a.locations, a.weights))
    reference = None if a.reference is None else dense(a.reference.float())
    found = {
        "value": sums_like(value, "value" in wanted),
        "locations": torch.empty_like(locations),
        "weights": torch.empty_like(weights),
    }
    of_reference = None if reference is None else sums_like(reference, "reference" in wanted)
    launch(
        "attention",
        *(value, locations, weights, dense(gradient), *found.values(), _softmax_scratch(a, weights)),
        *(dense(a.spatial_shapes.int()), dense(a.level_start_index.int()), reference, of_reference),
        points_per_level=tuple(a.points_per_level),
        anchors=a.anchors,
        offset_scale=float(a.offset_scale),
    )
    return found | {"reference": of_reference}


def deform_sample(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    input, packed = dense(a.input), a.mask is None
    offset = dense(positions_for(input, a.offset))
    mask = offset if packed else dense(positions_for(input, a.mask))
    of_offset = torch.zeros_like(offset) if packed else torch.empty_like(offset)  # A packed tensor ends in padding.
    found = {
        "input": sums_like(input, "input" in wanted),
        "offset": of_offset,
        "mask": of_offset if packed else torch.empty_like(mask),
    }
    launch(
        "sampling",
        *(input, offset, mask, dense(gradient), *found.values(), _softmax_scratch(a, mask)),
        **{name: tuple(getattr(a, name)) for name in ("kernel_shape", "strides", "pads", "dilations")},
        group=a.group,
        offset_scale=float(a.offset_scale),
        remove_center=int(a.remove_center),
        packed=int(packed),
    )
    return found


def direct_max_pool(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    sums = sums_like(a.features, True)
    launch("max_pool", gradient.contiguous(), a.argmax.contiguous(), sums, argmax_rows=a.argmax_rows)
    return {"features": sums}
