"""A sparse voxel tensor, and the sites that the tensors of one resolution share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtconv.errors import Error, located
from trtconv.operators.convolution import window_sizes
from trtconv.operators.shapes import require_rank, require_shape
from trtconv.operators.sparse import OPEN, growth, order_pays
from trtconv.operators.spec import Arguments
from trtconv_torch import markers
from trtconv_torch.internals import dispatch, tracing
from trtconv_torch.library import dispatch as call


class Geometry(NamedTuple):
    """Tap k of output q reads q * stride - padding + k * dilation."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def attributes(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "pads": self.padding * 2,
            "dilations": self.dilation,
        }


@dataclasses.dataclass(eq=False)
class Sites:
    """Coordinates, with the maps and the coarser sites that have been made from them.

    PyTorch cuts the rows to their count. An exported graph cannot, so there the count goes along with them.
    """

    coordinates: Tensor
    count: Tensor | None
    spatial_shape: tuple[int, ...] | None  # None by MinkowskiEngine's rules.
    tensor_stride: tuple[int, ...]
    first: Tensor  # The coordinates that the network started from.
    finer: "tuple[Sites, Geometry] | None" = None
    made: dict[Any, Any] = dataclasses.field(default_factory=dict)
    batch_size: int = 1
    orders: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict, init=False)  # By their maps.

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling() and self.coordinates.is_inference():  # Such a tensor has no version.
            with torch.inference_mode(False):
                self.coordinates = self.coordinates.clone()

    @property
    def version(self) -> int:
        """It rises whenever the coordinates are edited in place, which outdates what was made from them."""
        return 0 if torch.compiler.is_dynamo_compiling() else dispatch.version(self.coordinates)

    def map_from(self, inputs: "Sites", geometry: Geometry, transposed: bool = False) -> Tensor:
        key = (inputs, inputs.version, self.version, geometry, transposed)
        if key not in self.made or torch.compiler.is_dynamo_compiling():
            arguments = inputs.coordinates, self.coordinates, inputs.count, self.count
            self.made[key] = call("sparse_map", *arguments, **geometry.attributes(), transposed=int(transposed))
        return self.made[key]

    def convolve(self, features: Tensor, neighbours: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Onto these sites. On a GPU, the layers that share a large map share an order of its rows."""
        order = None
        if features.is_cuda and not torch.compiler.is_compiling():
            columns, taps, channels = weight.shape
            if neighbours not in self.orders and order_pays(taps, neighbours.shape[1], [(columns, 2 * channels)]):
                self.orders[neighbours] = call("sparse_order", neighbours, self.count, sorts_all=1)
            order = self.orders.get(neighbours)
        return call("sparse_conv", features, neighbours, weight, self.count, bias=bias, order=order)

    def _grown(
        self, geometry: Geometry, shape: tuple[int, ...] | None, transposed: bool
    ) -> tuple[Tensor, Tensor | None]:
        attributes = geometry.attributes() | {"transposed": int(transposed)}
        attributes |= {"rule": "minkowski"} if shape is None else {"spatial_shape": tuple(map(int, shape))}
        if torch.compiler.is_exporting():
            attributes |= {"capacity": OPEN, "batch_size": int(self.batch_size)}
        else:
            attributes["capacity"] = _rounded_up(max(len(self.coordinates), 1)) * growth(attributes)
        return counted(*call("sparse_sites", self.coordinates, self.count, self.first, **attributes)[:2])

    def like(self, coordinates: Tensor, count: Tensor | None, **changes: Any) -> "Sites":
        """Other sites on the same grid."""
        changes.setdefault("finer", None)
        return dataclasses.replace(self, coordinates=coordinates, count=count, made={}, **changes)

    def strided(self, geometry: Geometry) -> "Sites":
        """By spconv's rules."""
        key = (geometry, self.version)
        if key not in self.made:
            shape = window_sizes(Arguments(**geometry.attributes()), self.spatial_shape or (), geometry.kernel)
            self.made[key] = self.like(
                *self._grown(geometry, shape, False), spatial_shape=shape, finer=(self, geometry)
            )
        return self.made[key]

    def spread(self, geometry: Geometry, shape: tuple[int, ...] | None, tensor_stride: tuple[int, ...]) -> "Sites":
        """All that a transposed layer reaches, inside `shape` if there is one."""
        key = (geometry, shape, tensor_stride, self.version)
        if key not in self.made:
            found = self._grown(geometry, shape, True)
            self.made[key] = self.like(*found, spatial_shape=shape, tensor_stride=tensor_stride)
        return self.made[key]

    def snapped(self, stride: Sequence[int], geometry: Geometry) -> "Sites":
        """By MinkowskiEngine's rules."""
        step = tuple(old * new for old, new in zip(self.tensor_stride, stride, strict=True))
        key = (step, self.version)
        if key not in self.made:
            found = call(
                "sparse_sites",
                self.coordinates,
                self.count,
                kernel_shape=[1] * len(step),
                strides=step,
                rule="minkowski",
            )
            self.made[key] = self.like(
                *counted(*found[:2]), spatial_shape=None, tensor_stride=step, finer=(self, geometry)
            )
        return self.made[key]


def _rounded_up(rows: int) -> int:
    """To three significant bits. A capacity is an attribute, and so a part of a launch's plan."""
    unit = 1 << max(rows.bit_length() - 3, 0) if isinstance(rows, int) else 1
    return -(-rows // unit) * unit


class Rulebook(NamedTuple):
    """What the first layer with an `indice_key` made, and later ones with that key use again."""

    layer: str
    geometry: Geometry
    inputs: Sites
    outputs: Sites
    map: Tensor
    versions: tuple[int, int]  # Of the two sites, when the map was made.
    transposed: bool = False


def counted(rows: Tensor, count: Tensor | None, like: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The real rows, or all with their count where they cannot be cut. `like` was given with the same count before."""
    if count is not None and torch.compiler.is_exporting():
        return markers.resized(rows, count, like), count
    if count is None or (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
        return rows, count
    return rows[: max(int(count), 0)], None


def _size(size: Any) -> Any:
    """One that a trace has read from the data stays open, since submanifold layers do not need it."""
    return size if isinstance(size, torch.SymInt) and tracing.data_symbols(size) else int(size)


def to_dense(features: Tensor, indices: Tensor, count: Tensor | None, sizes: Sequence[int]) -> Tensor:
    """`sizes` has the batch and the grid. The first two of four axes are scattered as one."""
    frames, *grid = map(int, sizes)
    if torch.compiler.is_exporting():
        indices = markers.in_batch(indices, frames)
    if len(grid) < 4:
        return torch.ops.trtconv.to_dense(features, indices, count, batch_size=frames, spatial_shape=grid)
    outer, inner = indices[:, 1:2], indices[:, 2:3]
    is_inside = (outer >= 0) & (outer < grid[0]) & (inner >= 0) & (inner < grid[1])
    joined = torch.cat([indices[:, :1], torch.where(is_inside, outer * grid[1] + inner, -1), indices[:, 3:]], 1)
    dense = torch.ops.trtconv.to_dense(
        features, joined, count, batch_size=frames, spatial_shape=[grid[0] * grid[1], *grid[2:]]
    )
    return dense.unflatten(2, grid[:2])


class SparseTensor:
    """Features [rows, C] at int32 coordinates [rows, 1 + 2 to 4], each the batch and then (t, z,) y, x.

    Args:
        spatial_shape: The grid. With it the layers follow spconv's rules, and without it MinkowskiEngine's.
        count: One int32 that says how many rows are real, if the others are padding.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int] | None = None,
        batch_size: int = 1,
        count: Tensor | None = None,
    ) -> None:
        with located("SparseTensor"):
            require_rank("features", tuple(features.shape), 2)
            require_rank("indices", tuple(indices.shape), 2)
            rank = int(indices.shape[1]) - 1 if spatial_shape is None else len(spatial_shape)
            require_shape("indices", tuple(indices.shape), (features.shape[0], rank + 1))
            if indices.is_floating_point() or rank not in (2, 3, 4):
                raise Error("indices must be integers: the batch, and two to four coordinates.")
        count = None if count is None else count.reshape(1).int()
        self.features = counted(features, count)[0]
        indices, count = counted(indices.int(), count, self.features)
        shape = None if spatial_shape is None else tuple(map(_size, spatial_shape))
        self.sites = Sites(indices, count, shape, (1,) * rank, indices, batch_size=_size(batch_size))
        self.batch_size = self.sites.batch_size
        self.keyed: dict[str, Rulebook] = {}  # By `indice_key`.

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseTensor":
        """The cells of `x` [batch, *spatial_shape, C] with a feature that is not zero, in their order."""
        with located("from_dense"):
            require_rank("x", tuple(x.shape), 4, 5, 6)
        cells = x.flatten(0, -2)
        rows, count = torch.ops.trtconv.select_rows((cells != 0).int().amax(1))
        features, columns = cells.index_select(0, rows), list[Tensor]()
        for size in map(int, reversed(x.shape[:-1])):
            rows, columns = rows // size, [rows % size, *columns]
        return cls(features, torch.stack(columns, 1), x.shape[1:-1], x.shape[0], count)

    @property
    def indices(self) -> Tensor:
        return self.sites.coordinates

    @property
    def spatial_shape(self) -> list[int] | None:
        return None if self.sites.spatial_shape is None else list(self.sites.spatial_shape)

    def replace_feature(self, features: Tensor, sites: Sites | None = None) -> "SparseTensor":
        result = object.__new__(SparseTensor)
        result.__dict__.update(self.__dict__, features=features, sites=sites or self.sites)
        return result

    def select(self, mask: Tensor) -> "SparseTensor":
        """The rows where `mask` [rows] is true, in their order."""
        with located("select"):
            require_shape("mask", tuple(mask.shape), self.features.shape[:1])
        rows, count = counted(*torch.ops.trtconv.select_rows(mask.bool().int(), self.sites.count))
        return self.replace_feature(
            self.features.index_select(0, rows), self.sites.like(self.indices.index_select(0, rows), count)
        )

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        if other.sites is not self.sites:
            raise Error("only sparse tensors on the same sites can be added. For others, use ops.sparse_add.")
        return self.replace_feature(self.features + other.features)

    def dense(self, channels_first: bool = True) -> Tensor:
        """[batch, C, *spatial_shape]. Sites outside the grid are left out."""
        if self.spatial_shape is None:
            raise Error("a sparse tensor without a spatial_shape has no dense form.")
        dense = to_dense(self.features, self.indices, self.sites.count, [self.batch_size, *self.spatial_shape])
        return dense if channels_first else dense.movedim(1, -1)
