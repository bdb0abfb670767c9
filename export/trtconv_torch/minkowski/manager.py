"""The sets of sites that one pass through a network makes, and the rules by which a layer finds or makes its own."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch import markers
from trtconv_torch.minkowski import rows
from trtconv_torch.minkowski.rows import Stride
from trtconv_torch.minkowski.windows import KernelGenerator, check_dimension, single_tap
from trtconv_torch.sparse_tensor import Sites, counted


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CoordinateMapKey:
    """Tensors with one key have the same sites in the same order."""

    sites: Sites
    name: str = ""  # Empty for the first sites of a tensor stride. Strided layers pass it on.

    def get_tensor_stride(self) -> list[int]:
        return list(self.sites.tensor_stride)

    def __repr__(self) -> str:
        return f"sites of tensor stride {self.get_tensor_stride()} {self.name}".strip()


class CoordinateManager:
    max_batch_size = 32  # The capacity of an exported global pooling.

    def __init__(self, D: int = 0, **_: object) -> None:
        self.D = check_dimension(D)
        self._keys: dict[tuple[Stride, str], CoordinateMapKey] = {}
        self._first: Sites | None = None
        self._origin: CoordinateMapKey | None = None

    def _add(self, sites: Sites, name: str = "") -> CoordinateMapKey:
        if (sites.tensor_stride, name) in self._keys:
            name = f"{name}#{len(self._keys)}"
        self._first = self._first or sites
        return self._keys.setdefault((sites.tensor_stride, name), CoordinateMapKey(sites, name))

    def stride(self, key: CoordinateMapKey, stride: int | Sequence[int]) -> CoordinateMapKey:
        steps = [stride] * self.D if isinstance(stride, int) else stride
        coarse = tuple(unit * step for unit, step in zip(key.sites.tensor_stride, steps, strict=True))
        if coarse == key.sites.tensor_stride:
            return key
        return self._keys.get((coarse, key.name)) or self._add(key.sites.snapped(steps, single_tap(self.D)), key.name)

    def _finer(self, key: CoordinateMapKey, kernel: KernelGenerator) -> CoordinateMapKey:
        """A transposed layer goes to the first sites of its tensor stride, and makes new ones if there are none."""
        pairs = list(zip(key.sites.tensor_stride, kernel.kernel_stride, strict=True))
        if any(unit % step for unit, step in pairs):
            raise Error(f"a transposed layer of stride {kernel.kernel_stride} cannot refine {key}.")
        fine = tuple(unit // step for unit, step in pairs)
        if (fine, "") in self._keys and not kernel.expand_coordinates:
            return self._keys[fine, ""]
        source = rows.listed(key.sites.coordinates, key.sites.count, fine)
        window, taps = kernel._window(source, pooling=False)
        if taps is not None:
            raise Error("trtconv's MinkowskiEngine cannot make new sites with a HYPER_CROSS kernel.")
        return self._add(source.spread(window, None, fine))

    def _union(self, keys: Sequence[CoordinateMapKey]) -> CoordinateMapKey:
        if len({key.sites.tensor_stride for key in keys}) != 1:
            raise Error(f"a union takes tensors of one tensor stride, not {list(keys)}.")
        joined = rows.listed(torch.cat([key.sites.coordinates for key in keys]))
        return self._add(rows.distinct(joined, keys[0].sites.tensor_stride), "union")

    def origin(self) -> CoordinateMapKey:
        """One site for each frame. In an exported graph their number is a count, so that it may vary."""
        if self._origin is None:
            assert self._first is not None
            first, count = self._first, None
            if torch.compiler.is_exporting():
                size, frames = self.max_batch_size, rows.frames(first)
                ends = (frames[:, None] + 1).float()
                needed = rows.reduce(ends, first, frames * 0, ends.new_zeros(1, 1), "max")
                count = needed.clamp(0, size).int()[0]
            else:
                size = max(int(rows.frames(first).max()) + 1, 0) if len(first.coordinates) else 0
            batch = torch.arange(size, dtype=torch.int32, device=first.coordinates.device)
            coordinates = torch.nn.functional.pad(batch[:, None], (0, self.D))
            self._origin = CoordinateMapKey(rows.listed(*counted(coordinates, count), (0,) * self.D))
        return self._origin

    def _by_frame(self, features: Tensor, sites: Sites, reduction: str) -> Tensor:
        """Its padding rows are not marked as such."""
        size = self.max_batch_size if torch.compiler.is_exporting() else len(self.origin().sites.coordinates)
        return rows.reduce(features, sites, self._frames(sites), features.new_zeros(size, features.shape[1]), reduction)

    def _frames(self, sites: Sites) -> Tensor:
        coordinates = sites.coordinates.int()
        if torch.compiler.is_exporting():
            coordinates = markers.in_batch(coordinates, self.max_batch_size)
        return coordinates[:, 0]
