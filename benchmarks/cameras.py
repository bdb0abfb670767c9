"""BEV pooling and attention over cameras, for six cameras that look around a car as nuScenes' do."""

import math

import torch
from torch import Tensor

from benchmarks.grid_attention import attention_by_grid
from benchmarks.timing import Prepared, Row, Rows, features, replayed
from trtconv_torch import ops

# Depths from, to and by, in metres; the features' height, width and channels; the grid's side in cells and in metres.
POOLINGS = {
    "bevfusion": ((1.0, 60.0, 0.5), (32, 88, 80), (360, 108.0)),
    "bevdet-r50": ((1.0, 60.0, 1.0), (16, 44, 64), (128, 102.4)),
}
# A camera's levels.
ATTENTIONS = {
    "bevformer-base": [(116, 200), (58, 100), (29, 50), (15, 25)],
    "sparse4d-r50": [(64, 176), (32, 88), (16, 44), (8, 22)],
}
_HEADS, _HEAD_CHANNELS = 8, 32
_YAWS = (0, 55, 110, 180, -110, -55)
_HALF_VIEW = 0.58  # The tangent of half the horizontal field of view.
_PITCH = math.radians(1)


def cells_of_points(depths: Tensor, height: int, width: int, side: int, metres: float) -> Tensor:
    """[camera, depth, row, column], with -1 outside the grid."""
    right, down = torch.linspace(-1, 1, width) * _HALF_VIEW, torch.linspace(-1, 1, height) * _HALF_VIEW * height / width
    rays = torch.complex(*torch.broadcast_tensors(1 - _PITCH * down[:, None], -right))
    turns = torch.polar(torch.ones(len(_YAWS)), torch.tensor(_YAWS).deg2rad())[:, None, None, None]
    places = ((torch.view_as_real(turns * (0.5 + depths[:, None, None] * rays)) / metres + 0.5) * side).floor().int()
    return torch.where(((places >= 0) & (places < side)).all(-1), places[..., 0] * side + places[..., 1], -1)


def _pool(name: str, bins: tuple[float, ...], sizes: tuple[int, int, int], grid: tuple[int, float]) -> Row:
    (height, width, channels), rows = sizes, grid[0] ** 2
    cells = cells_of_points(torch.arange(*bins), height, width, *grid).cuda()
    depth = torch.randn(cells.shape, device="cuda").softmax(1).half()
    pixels = features(len(_YAWS) * height * width, channels)
    of_pixels = torch.arange(len(pixels), device="cuda").view(-1, 1, height, width).expand_as(cells)
    tables = [table.flatten().int() for table in (torch.arange(cells.numel(), device="cuda"), of_pixels, cells)]
    order = tables[2].argsort(stable=True)[int((cells < 0).sum()) :]
    in_order = [table[order] for table in tables]
    # The points outside go to rows of their own, which spares PyTorch a selection and keeps its atomics apart.
    targets = torch.where(tables[2] < 0, rows + tables[1], tables[2])

    def in_pytorch(depth: Tensor, pixels: Tensor) -> Tensor:
        products = (depth[..., None] * pixels.view(-1, 1, height, width, channels)).view(-1, channels)
        return products.new_zeros(rows + len(pixels), channels).index_add_(0, targets, products)[:rows]

    pool = torch.ops.trtconv.bev_pool
    fixed = Prepared(lambda: pool(depth.flatten(), pixels, *in_order, out_rows=rows, is_sorted=1))
    sorting = Prepared(lambda: pool(depth.flatten(), pixels, *tables, out_rows=rows))
    want = in_pytorch(depth.double(), pixels.double())
    return {
        "name": name,
        "points": len(order),
        "ours": fixed.time(),
        "with_sort": sorting.time(),
        "index_add": replayed(lambda: in_pytorch(depth, pixels)),
        "error": max(fixed.error(want), sorting.error(want)),
    }


def pooling() -> Rows:
    for name, workload in POOLINGS.items():
        yield _pool(name, *workload)


def _projected(places: Tensor, heights: Tensor, aspect: float) -> Tensor:
    """Complex places on the ground, and heights, as [..., camera, (x, y)]. It is far outside behind a camera."""
    seen = places[..., None] * torch.polar(torch.ones(len(_YAWS)), -torch.tensor(_YAWS).deg2rad()) - 0.5
    steps = torch.stack(torch.broadcast_tensors(-seen.imag, -heights[..., None] * aspect), -1)
    return (0.5 + steps / seen.real.clamp(min=1e-5)[..., None] / (2 * _HALF_VIEW)).cuda()[None]


def _attend(name: str, sizes: list[tuple[int, int]]) -> Row:
    """The baseline is our deformable attention of every camera for every query, with its locations given."""
    cameras, levels, aspect = len(_YAWS), len(sizes), sizes[0][1] / sizes[0][0]
    if name.startswith("bevformer"):  # A pillar of four anchors on each cell, and eight points around them.
        side = (torch.arange(200) - 99.5) * 0.512
        reference = _projected(torch.complex(side, side[:, None]).view(-1, 1), torch.linspace(-4.5, 2.5, 4), aspect)
        seen = ((reference > 0) & (reference < 1)).all(4).any(2, keepdim=True)
        shape = (1, side.numel() ** 2, _HEADS, 1, levels, 8)
        more = {"offset": features(*shape[:3], *shape[4:], 2, scale=3), "visible": seen[:, :, 0].int()}
    else:  # 13 points in a box around each anchor.
        places = torch.view_as_complex(100 * torch.rand(900, 1, 2) - 50 + torch.randn(900, 13, 2))
        reference = _projected(places, torch.randn(900, 13) - 1, aspect)
        seen, shape, more = ((reference > 0) & (reference < 1)).all(4), (1, 900, _HEADS, cameras, levels, 13), {}
    shapes = torch.tensor([sizes] * cameras, dtype=torch.int32, device="cuda")
    areas = shapes.prod(2).flatten()
    starts, weights = (areas.cumsum(0) - areas).int().view(cameras, -1), features(*shape)
    value = torch.randn(1, int(areas.sum()), _HEADS, _HEAD_CHANNELS, device="cuda").half()
    ours = Prepared(lambda: torch.ops.trtconv.camera_attention(value, shapes, starts, reference, weights, **more))

    anchors = reference[0, :, torch.arange(shape[5]) % reference.shape[2]].permute(2, 0, 1, 3)[:, :, None, None]
    shifts = more["offset"] / shapes[0, :, None].flip(2).float() if more else anchors.new_zeros(_HEADS, levels, 1, 2)
    locations, points = (anchors.clamp(-9, 9) + shifts).flatten(3, 4), [shape[5]] * levels
    shares = (weights[0].permute(2, 0, 1, 3, 4) * seen[0].permute(2, 0, 1)[:, :, None, None]).flatten(3)
    images = value.view(cameras, -1, _HEADS, _HEAD_CHANNELS)
    every = Prepared(lambda: ops.deform_attention(images, shapes[0], starts[0], locations, shares, points))
    some = slice(2000)
    want = attention_by_grid(images.double(), sizes, locations[:, some].double(), shares[:, some].double(), points)
    return {
        "name": name,
        "seen": float(seen.float().mean()),
        "ours": ours.time(),
        "every_camera": every.time(),
        "error": ours.error(want.sum(0, keepdim=True)),
    }


def attention() -> Rows:
    for name, sizes in ATTENTIONS.items():
        yield _attend(name, sizes)
