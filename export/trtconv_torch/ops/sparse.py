"""Sparse voxel convolution. Weights are [output channels, *kernel, input channels], as spconv 2 stores them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv.operators.shapes import require, require_rank
from trtconv_torch.ops.arguments import Ints, per_axis
from trtconv_torch.sparse_tensor import Geometry, Sites, SparseTensor


def voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    lengths: Tensor | None = None,
    *,
    max_points: int = 0,
    max_voxels: int = 0,
) -> SparseTensor:
    """The mean of the points in each voxel, in the order of (cloud, z, y, x). Points outside the range are left out.

    Args:
        points: [clouds, points, features] or [points, features]. The first three features are x, y and z.
        voxel_size: Along x, y and z.
        point_range: The least x, y and z, and then the greatest.
        lengths: For each cloud, how many of its points are real.
        max_points: If not zero, a voxel takes only its first so many points.
        max_voxels: If not zero, the rows that an engine has room for. More is an overflow.
    """
    require(
        len(voxel_size) == 3 and len(point_range) == 6 and min(voxel_size) > 0,
        "voxelize takes three positive sizes and a range of six numbers",
    )
    points = points[None] if points.dim() == 2 else points
    shape = [round((point_range[axis + 3] - point_range[axis]) / voxel_size[axis]) for axis in (2, 1, 0)]
    features, indices, count, _ = torch.ops.trtconv.voxelize(
        points.detach(),
        None if lengths is None else lengths.reshape(-1).int(),
        spatial_shape=shape,
        corner=list(map(float, point_range[:3])),
        voxel_size=list(map(float, voxel_size)),
        max_points=max_points,
        capacity=max_voxels if torch.compiler.is_exporting() else 0,
    )
    return SparseTensor(features.to(points.dtype), indices, shape, points.shape[0], count)


def geometry_of(x: SparseTensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Geometry:
    named = zip(Geometry._fields, (kernel, stride, padding, dilation), strict=True)
    return Geometry(*(tuple(per_axis(name, value, len(x.sites.tensor_stride))) for name, value in named))


def centred(sites: Sites, geometry: Geometry) -> Geometry:
    """The window of a submanifold layer, and of any layer of MinkowskiEngine, where an even axis starts at the site."""
    if sites.spatial_shape is not None and any(size % 2 == 0 for size in geometry.kernel):
        raise Error(f"a submanifold kernel must be odd, not {list(geometry.kernel)}.")
    dilation = tuple(step * unit for step, unit in zip(geometry.dilation, sites.tensor_stride, strict=True))
    padding = tuple(size // 2 * step * (size % 2) for size, step in zip(geometry.kernel, dilation, strict=True))
    return Geometry(geometry.kernel, (1,) * len(dilation), padding, dilation)


def outputs_of(sites: Sites, geometry: Geometry) -> tuple[Sites, Geometry]:
    """A strided layer's sites, and the geometry of its map."""
    if sites.spatial_shape is not None:
        return sites.strided(geometry), geometry
    window = centred(sites, geometry)
    return (sites if set(geometry.stride) == {1} else sites.snapped(geometry.stride, window)), window


def convolve(x: SparseTensor, sites: Sites, neighbours: Tensor, weight: Tensor, bias: Tensor | None) -> SparseTensor:
    return x.replace_feature(
        torch.ops.trtconv.sparse_conv(x.features, neighbours, weight.flatten(1, -2), sites.count, bias=bias), sites
    )


def _kernel(x: SparseTensor, weight: Tensor) -> tuple[int, ...]:
    require_rank("weight", tuple(weight.shape), len(x.sites.tensor_stride) + 2)
    return tuple(weight.shape[1:-1])


def submanifold_conv(x: SparseTensor, weight: Tensor, bias: Tensor | None = None, dilation: Ints = 1) -> SparseTensor:
    """The outputs are the input's sites."""
    geometry = centred(x.sites, geometry_of(x, _kernel(x, weight), 1, 0, dilation))
    return convolve(x, x.sites, x.sites.map_from(x.sites, geometry), weight, bias)


def sparse_conv(
    x: SparseTensor, weight: Tensor, bias: Tensor | None = None, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1
) -> SparseTensor:
    """By spconv's rules there is an output wherever a window holds an input. MinkowskiEngine's have no padding."""
    sites, geometry = outputs_of(x.sites, geometry_of(x, _kernel(x, weight), stride, padding, dilation))
    return convolve(x, sites, sites.map_from(x.sites, geometry), weight, bias)


def sparse_inverse_conv(x: SparseTensor, weight: Tensor, bias: Tensor | None = None) -> SparseTensor:
    """Back onto the sites from before the strided layer that made those of `x`, through that layer's window."""
    if x.sites.finer is None:
        raise Error("an inverse convolution needs sites that a strided layer made.")
    sites, geometry = x.sites.finer
    if _kernel(x, weight) != geometry.kernel:
        raise Error(f"the kernel is {list(_kernel(x, weight))}, but the strided layer's was {list(geometry.kernel)}.")
    return convolve(x, sites, sites.map_from(x.sites, geometry, transposed=True), weight, bias)


def sparse_max_pool(
    x: SparseTensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1
) -> SparseTensor:
    """The maximum over the inputs that exist, so it may be negative. The stride's default is the kernel's size."""
    sites, geometry = outputs_of(x.sites, geometry_of(x, kernel_size, stride or kernel_size, padding, dilation))
    return x.replace_feature(
        torch.ops.trtconv.sparse_pool(x.features, sites.map_from(x.sites, geometry), sites.count), sites
    )
