"""The gradients of deformable attention, deformable sampling and direct max pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trtconv.operators.spec import Arguments
from trtconv_torch.gradients.launching import Gradients, dense, launch, sums_like
from trtconv_torch.kernels import on_device
from trtconv_torch.reference.deformable import sampled_taps, window_origins


def _of_sums(
    value: Tensor, levels: Tensor, positions: Tensor, weights: Tensor, gradient: Tensor, softmax: bool, of_value: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of the value, the positions and the weights. plugins/gradients/gradients.h has the shapes."""
    weights = dense(weights.softmax(3, dtype=torch.float32) if softmax else weights.float())
    positions, sums = dense(positions), sums_like(value, of_value)
    of_positions, of_weights = torch.empty_like(positions), torch.empty_like(weights)
    tensors = dense(value), dense(levels.int()), positions, weights, dense(gradient)
    launch("sampling", *tensors, sums, of_positions, of_weights)
    if softmax:
        of_weights = torch.ops.aten._softmax_backward_data(of_weights, weights, 3, torch.float32)
    return sums, of_positions, of_weights


def deform_attention(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    points = [(level, point, count) for level, count in enumerate(a.points_per_level) for point in range(count)]
    device, locations = gradient.device, a.locations.float()
    levels = torch.cat([a.spatial_shapes, a.level_start_index[:, None]], 1)
    levels = levels.index_select(0, on_device(tuple(level for level, _, _ in points), device))
    size = step = levels[:, :2].flip(1).float()
    if a.reference is None:
        positions = locations * size - 0.5
    else:
        # Each point has one of a query's reference points or boxes.
        places = on_device(tuple(l % a.reference.shape[2] * a.anchors + p % a.anchors for l, p, _ in points), device)  # noqa: E741
        listed = a.reference.float().unflatten(3, (a.anchors, -1)).flatten(2, 3)
        reference = listed.index_select(2, places)[:, :, None]
        if boxes := reference.shape[4] == 4:
            unit = size * a.offset_scale / on_device(tuple(count for _, _, count in points), device)[:, None]
            step = reference[..., 2:] * unit
        positions = reference[..., :2] * size - 0.5 + (locations * step if boxes else locations)
    sums, moves, of_weights = _of_sums(a.value, levels, positions, a.weights, gradient, a.softmax, "value" in wanted)
    found = {"value": sums, "weights": of_weights, "locations": moves * step if a.reference is None or boxes else moves}
    if "reference" in wanted:
        parts = [moves.sum(2) * size, *([(moves * locations).sum(2) * unit] if boxes else [])]
        by_point = torch.cat(parts, 3).sum_to_size(*listed.shape[:2], len(points), listed.shape[3])
        found["reference"] = listed.new_zeros(listed.shape).index_add_(2, places, by_point).view(a.reference.shape)
    return found


def deform_sample(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    """It is attention on one level, with the pixels for its queries."""
    places, device, (batch, height, width, _) = sampled_taps(a), gradient.device, a.input.shape
    taps, shape = len(places), (batch, a.offset.shape[1] * a.offset.shape[2], a.group, -1)
    if a.mask is None:
        offset, mask = a.offset[..., : a.group * 3 * taps].reshape(shape).split([2 * taps, taps], 3)
    else:
        offset, mask = a.offset.reshape(shape), a.mask.reshape(shape)
    centres = [dilation * (size - 1) // 2 for dilation, size in zip(a.dilations, a.kernel_shape, strict=True)]
    steps = tuple(place[axis] * a.dilations[axis] - centres[axis] for place in places for axis in (1, 0))
    origins = window_origins(a, a.offset.shape[1:3])
    bases = torch.stack([origins[axis] + centres[axis] for axis in (1, 0)], 1)[:, None, None]
    moved = (offset.float() + on_device(steps, device)).unflatten(3, (taps, 2))
    value, levels = a.input.reshape(batch, height * width, a.group, -1), on_device((height, width, 0), device)
    positions = torch.add(bases, moved, alpha=a.offset_scale)
    sums, moves, of_mask = _of_sums(
        value, levels.expand(taps, 3), positions, mask, gradient, a.softmax, "input" in wanted
    )
    of_input, of_offset = None if sums is None else sums.view(a.input.shape), moves.flatten(3).mul_(a.offset_scale)
    if a.mask is not None:
        return {"input": of_input, "offset": of_offset.view(a.offset.shape), "mask": of_mask.view(a.mask.shape)}
    packed = torch.cat([of_offset, of_mask], 3).view(*a.offset.shape[:3], -1)
    return {"input": of_input, "offset": functional.pad(packed, (0, a.offset.shape[3] - packed.shape[3]))}


def direct_max_pool(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    sums = sums_like(a.features, True)
    launch("max_pool", gradient.contiguous(), a.argmax.contiguous(), sums, argmax_rows=a.argmax_rows)
    return {"features": sums}
