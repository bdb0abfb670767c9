"""Non-maximum suppression, and the pooling of features in boxes."""

from trtconv.operators.shapes import fixed, require, require_rank, require_shape
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

CENTRE, UPRIGHT, ROTATED = 2, 4, 5  # The columns of a box say what it is.
LARGEST_LIMIT = 2**24


def _resolve_nms(a: Arguments) -> Resolution:
    require_rank("boxes", a.boxes, 3)
    require_rank("scores", a.scores, 3)
    images, rows, columns = a.boxes
    kinds = (CENTRE, UPRIGHT, ROTATED)
    require(fixed("a box's columns", columns) in kinds, f"a box has 2, 4 or 5 columns, not {columns}")
    require_shape("scores", a.scores, (images, a.scores[1], rows))
    require_shape("labels", a.labels, (images, rows))
    for name in ("threshold", "score_threshold", "count"):
        require_shape(name, getattr(a, name), (1,))
    for name in ("pre_max", "post_max"):
        require(0 <= getattr(a, name) <= LARGEST_LIMIT, f"{name} is {getattr(a, name)}, outside 0 to {LARGEST_LIMIT}")
    return [(images, a.scores[1], a.post_max or a.pre_max or rows), (images, a.scores[1])], {}, None


# For each image and class: the kept boxes, best first and then -1, and their number. A limit of 0 is none.
NMS = Operator(
    "nms",
    (
        Port("boxes", Role.FLOATS).counted_by("count", 1),
        Port("scores", Role.FLOATS).counted_by("count", 2),
        Port("threshold", Role.FLOATS),
        Port("score_threshold", Role.FLOATS, optional=True),
        Port("labels", Role.INDICES, optional=True).counted_by("count", 1),
        Port("count", Role.INDICES, optional=True),
    ),
    (Port("indices", Role.INDICES), Port("counts", Role.INDICES)),
    {"pre_max": 0, "post_max": 0},
    _resolve_nms,
)


def _resolve_roi_align(a: Arguments) -> Resolution:
    require_rank("input", a.input, 4)
    require_rank("boxes", a.boxes, 2)
    require_shape("boxes", a.boxes, (a.boxes[0], UPRIGHT))
    require_shape("images", a.images, a.boxes[:1])
    require_shape("count", a.count, (1,))
    require(min(a.output_height, a.output_width) >= 1, "a box needs at least one bin")
    require(0 <= a.sampling_ratio <= 256, f"sampling_ratio is {a.sampling_ratio}, outside 0 to 256")
    return [(a.boxes[0], a.input[1], a.output_height, a.output_width)], {}, None


# As ONNX's RoiAlign that takes means. A box whose image does not exist gives zeros.
ROI_ALIGN = Operator(
    "roi_align",
    (
        Port("input", Role.FEATURES),
        Port("boxes", Role.FLOATS).counted_by("count"),
        Port("images", Role.INDICES).counted_by("count"),
        Port("count", Role.INDICES, optional=True),
    ),
    (Port("output", Role.FEATURES).counted_by("count"),),
    {"output_height": 1, "output_width": 1, "sampling_ratio": 0, "spatial_scale": 1.0, "aligned": 1},
    _resolve_roi_align,
    trains=False,
)
