"""Multi-scale deformable attention."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.errors import located
from trtconv.operators.shapes import require, require_rank, require_shape
from trtconv_torch.library import dispatch


def deform_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    points_per_level: Sequence[int] | None = None,
    *,
    reference_points: Tensor | None = None,
    softmax: bool = False,
    offset_scale: float = 0.5,
) -> Tensor:
    """Each query's weighted sum of bilinear samples from several levels, as [batch, queries, heads * channels].

    Args:
        value: [batch, tokens, heads, channels].
        spatial_shapes: Each level's (height, width).
        level_start_index: Each level's first token. With None, the levels follow each other.
        sampling_locations: [batch, queries, heads, levels, points, 2], as (x, y) from 0 to 1.
        attention_weights: [batch, queries, heads, levels, points].
        points_per_level: With it, the locations and the weights have one axis for the points of all levels.
        reference_points: [batch, queries, levels or 1, 2 or 4]. With them, the locations are offsets: in pixels from a
            point, or in steps of `offset_scale / points` of a box's size from its centre.
        softmax: Whether the weights are logits, to be normalised over all of a head's points.
    """
    with located("deform_attention"):
        require_rank("value", tuple(value.shape), 4)
        require_rank("attention_weights", tuple(attention_weights.shape), 5 if points_per_level is None else 4)
        require_shape("sampling_locations", tuple(sampling_locations.shape), (*attention_weights.shape, 2))
        if points_per_level is None:
            points_per_level = [int(attention_weights.shape[4])] * int(attention_weights.shape[3])
            sampling_locations, attention_weights = sampling_locations.flatten(3, 4), attention_weights.flatten(3)
        shapes, starts = _levels(spatial_shapes, level_start_index, value)
    return dispatch(
        "deform_attention",
        value,
        shapes,
        starts,
        sampling_locations,
        attention_weights,
        reference_points,
        points_per_level=list(map(int, points_per_level)),
        softmax=int(softmax),
        offset_scale=float(offset_scale),
    )


def _levels(
    shapes: Tensor | Sequence[Sequence[int]], starts: Tensor | Sequence[int] | None, value: Tensor
) -> tuple[Tensor, Tensor]:
    """As int32 beside the value. Sizes are checked wherever that takes no wait for a GPU."""
    if not torch.compiler.is_compiling():
        shapes = shapes.tolist() if isinstance(shapes, Tensor) and shapes.is_cpu else shapes
        starts = starts.tolist() if isinstance(starts, Tensor) and starts.is_cpu else starts
    if not isinstance(shapes, Tensor):
        pairs = all(isinstance(size, Sequence | Tensor) and len(size) == 2 for size in shapes)
        require(pairs, "spatial_shapes must hold a height and a width for each level")
        cells = [height * width for height, width in shapes]
        starts = [0, *itertools.accumulate(cells[:-1])] if starts is None else starts
        if not isinstance(starts, Tensor) and not torch.compiler.is_compiling():
            for size, start, count in zip(shapes, starts, cells, strict=False):
                fits = min(*size, start) >= 0 and max(size) <= 2**24 and start + count <= value.shape[1]
                require(
                    fits, f"a level of size {list(size)} from token {start} on does not fit {value.shape[1]} tokens"
                )
    sizes = _int32(shapes, value.device)
    if starts is None:
        require_rank("spatial_shapes", tuple(sizes.shape), 2)
        areas = sizes[:, 0] * sizes[:, -1]
        starts = areas.cumsum(0) - areas
    return sizes, _int32(starts, value.device)


def _int32(numbers: Tensor | Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    if not isinstance(numbers, Tensor):
        return torch.tensor(numbers, dtype=torch.int32, device=device)
    wide = numbers.dtype == torch.int64 and not torch.compiler.is_exporting()
    return (numbers.clamp(-1, 2**31 - 1) if wide else numbers).to(device, torch.int32)
