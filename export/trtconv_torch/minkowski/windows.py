"""A layer's kernel, and the neighbour map that it gives between two sets of sites."""

import enum
import math

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch.ops.arguments import Ints, per_axis
from trtconv_torch.ops.sparse import centred
from trtconv_torch.sparse_tensor import Geometry, Sites


class RegionType(enum.IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


def single_tap(rank: int) -> Geometry:
    return Geometry((1,) * rank, (1,) * rank, (0,) * rank, (1,) * rank)


def check_dimension(dimension: int | None) -> int:
    if dimension not in (2, 3, 4):
        raise Error(f"the dimension is {dimension}, and trtconv's MinkowskiEngine has only 2, 3 and 4.")
    return int(dimension or 0)


class KernelGenerator:
    def __init__(
        self,
        kernel_size: Ints = -1,
        stride: Ints = 1,
        dilation: Ints = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: object = None,
        dimension: int | None = -1,
    ) -> None:
        self.dimension = check_dimension(dimension)
        self.kernel_size, self.kernel_stride, self.kernel_dilation = (
            list(per_axis(name, torch.as_tensor(value).tolist(), self.dimension))
            for name, value in (("kernel_size", kernel_size), ("stride", stride), ("dilation", dilation))
        )
        if min(*self.kernel_size, *self.kernel_stride, *self.kernel_dilation) < 1:
            raise Error(f"kernel_size, stride and dilation must be positive, not {kernel_size}, {stride}, {dilation}.")
        if region_type == RegionType.CUSTOM or region_offsets is not None or axis_types is not None:
            raise Error(
                "trtconv's MinkowskiEngine lacks custom regions: RegionType.CUSTOM, region_offsets, axis_types."
            )
        self.region_type, self.expand_coordinates = RegionType(region_type), expand_coordinates
        self._is_cross = region_type == RegionType.HYPER_CROSS
        if self._is_cross and math.prod(self.kernel_size) % 2 == 0:
            raise Error(f"a HYPER_CROSS kernel must be odd, not {self.kernel_size}.")
        self.kernel_volume = len(self._cross_taps()) if self._is_cross else math.prod(self.kernel_size)

    def __repr__(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"

    def _cross_taps(self) -> list[int]:
        """Their places in the whole window: the centre, and for each axis the taps after it and those before it."""
        centre = math.prod(self.kernel_size) // 2
        return [centre] + [
            centre + offset * math.prod(self.kernel_size[axis + 1 :])
            for axis, size in enumerate(self.kernel_size)
            for offset in (*range(1, size // 2 + 1), *range(-(size // 2), 0))
        ]

    def _window(self, finer: Sites, pooling: bool) -> tuple[Geometry, list[int] | None]:
        """The whole window, and the taps of it that are used if those are not all."""
        bare = single_tap(self.dimension)._replace(kernel=tuple(self.kernel_size))
        if pooling and self.kernel_size == self.kernel_stride:  # Each input goes to the site that it rounds down to.
            return bare._replace(dilation=finer.tensor_stride), None
        if self.kernel_volume == 1:
            return bare, None
        window = centred(finer, bare._replace(dilation=tuple(self.kernel_dilation)))
        return window, self._cross_taps() if self._is_cross else None

    def _neighbours(self, inputs: Sites, outputs: Sites, transposed: bool, pooling: bool = False) -> Tensor:
        window, taps = self._window(outputs if transposed else inputs, pooling)
        neighbours = outputs.map_from(inputs, window, transposed)
        return neighbours if taps is None else neighbours.index_select(0, torch.tensor(taps, device=neighbours.device))

    def _weight(self, kernel: Tensor) -> Tensor:
        """From [tap, input, output] with the first coordinate fastest, to [output, tap of our map, input]."""
        if not self._is_cross:
            rank = self.dimension
            cube = kernel.reshape(*self.kernel_size[::-1], *kernel.shape[-2:])
            kernel = cube.permute(*reversed(range(rank)), rank, rank + 1)
        return kernel.reshape(-1, *kernel.shape[-2:]).permute(2, 0, 1)
