"""Morton and Hilbert codes of cells in three axes, at a depth that is a tensor.

Every step is element-wise on one tensor of all orders, so an engine runs them as one kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.errors import Error, located, quoted
from trtconv.operators.shapes import require, require_shape
from trtconv.signature import RANGE_SUFFIX
from trtconv_torch import markers

BITS = 16  # Of a coordinate, at most.
ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")
# Each step moves the upper half of every group of bits away from the lower, until bit i is at 3i.
_SPREADING = ((16, 0x0000FF0000FF), (8, 0x00F00F00F00F), (4, 0x0C30C30C30C3), (2, 0x249249249249))


def depth_of(cells: Tensor, given: int | Tensor | None) -> Tensor:
    """Without a given one, the length in bits of the largest coordinate."""
    powers = torch.tensor([2**bit for bit in range(BITS + 1)], device=cells.device)
    depth = (cells.amax().abs() >= powers).sum() if given is None else torch.as_tensor(given).to(powers)
    markers.require(depth <= BITS, RANGE_SUFFIX, f"a code has at most {BITS} bits of each coordinate")
    return depth.clamp(0, BITS)


def _interleaved(axes: Sequence[Tensor]) -> Tensor:
    parts = []
    for axis in axes:
        for shift, mask in _SPREADING:
            axis = (axis | axis << shift) & mask
        parts.append(axis)
    return parts[0] << 2 | parts[1] << 1 | parts[2]


def _untwisted(axes: Sequence[Tensor]) -> list[Tensor]:
    """Skilling's method (Programming the Hilbert curve, 2004): each bit reflects or exchanges the bits below it."""
    first, *others = axes
    for bit in (2**place for place in range(BITS - 1, 0, -1)):
        first = torch.where(first & bit == 0, first, first ^ bit - 1)
        for index, other in enumerate(others):
            exchanges, differing = other & bit == 0, (first ^ other) & bit - 1
            first = torch.where(exchanges, first ^ differing, first ^ bit - 1)
            others[index] = torch.where(exchanges, other ^ differing, other)
    return [first, *others]


def space_filling_codes(cells: Tensor, orders: Sequence[str] = ORDERS, depth: int | Tensor | None = None) -> Tensor:
    """INT64 [orders, rows], from the lowest `depth` bits of `cells` [rows, 3]. "-trans" swaps the first two axes."""
    with located("space_filling_codes"):
        require_shape("cells", tuple(cells.shape), (*cells.shape[:1], 3))
        require(not cells.is_floating_point() and len(orders) > 0, "it takes cells of integers, and at least one order")
    return codes_at(cells, orders, depth_of(cells, depth))


def codes_at(cells: Tensor, orders: Sequence[str], depth: Tensor) -> Tensor:
    """A code's leading bits follow from the coordinates' alone. So these are moved up to BITS, and it back down."""
    if unknown := [order for order in orders if order not in ORDERS]:
        raise Error(f"the order {quoted(unknown)} is none of {quoted(ORDERS)}.")
    swaps, is_hilbert = (
        torch.tensor([[word in order] for order in orders], device=cells.device) for word in ("trans", "hilbert")
    )
    step = 2 ** (BITS - depth)
    x, y, z = (cells[:, axis].long() * step & 2**BITS - 1 for axis in range(3))
    axes = [torch.where(swaps, y, x), torch.where(swaps, x, y), z]
    code = _interleaved(axes)
    if any("hilbert" in order for order in orders):
        gray = _interleaved(_untwisted(axes))
        for shift in (1, 2, 4, 8, 16, 32):
            gray = gray ^ gray.div(2**shift, rounding_mode="trunc")
        code = torch.where(is_hilbert, gray, code)
    return code.div(step * step * step, rounding_mode="trunc")
