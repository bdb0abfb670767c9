"""Sparse voxel convolution. Weights are [output channels, *kernel, input channels], as spconv 2 stores them."""

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv.operators.shapes import require, require_rank
from trtconv_torch import markers
from trtconv_torch.library import dispatch
from trtconv_torch.ops.arguments import Ints, per_axis
from trtconv_torch.sparse_tensor import Geometry, Sites, SparseTensor, counted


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
    return x.replace_feature(sites.convolve(x.features, neighbours, weight.flatten(1, -2), bias), sites)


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


def spread_sites(x: SparseTensor, geometry: Geometry, output_padding: Ints = 0) -> tuple[Sites, Tensor]:
    """The new sites of a transposed layer, and its map."""
    sites, units = x.sites, x.sites.tensor_stride
    if sites.spatial_shape is None:
        if any(unit % step for unit, step in zip(units, geometry.stride, strict=True)):
            raise Error(f"the stride {list(geometry.stride)} does not divide the tensor stride {list(units)}.")
        shape, units = None, tuple(unit // step for unit, step in zip(units, geometry.stride, strict=True))
        geometry = centred(sites.like(sites.coordinates, None, tensor_stride=units), geometry)
    else:  # spconv leaves the dilation out of the shape.
        axes = zip(
            sites.spatial_shape, *geometry[:3], per_axis("output_padding", output_padding, len(units)), strict=True
        )
        shape = tuple((size - 1) * step - 2 * pad + kernel + more for size, kernel, step, pad, more in axes)
        require(min(shape) > 0, f"a transposed layer's output would have the shape {list(shape)}")
    spread = sites.spread(geometry, shape, units)
    return spread, spread.map_from(sites, geometry, transposed=True)


def sparse_conv_transpose(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    output_padding: Ints = 0,
) -> SparseTensor:
    """There is an output wherever an input's kernel reaches, as in MinkowskiEngine's generative layer."""
    geometry = geometry_of(x, _kernel(x, weight), stride, padding, dilation)
    return convolve(x, *spread_sites(x, geometry, output_padding), weight, bias)


def _pool(x: SparseTensor, reduction: str, *window: Ints) -> SparseTensor:
    sites, geometry = outputs_of(x.sites, geometry_of(x, *window))
    neighbours = sites.map_from(x.sites, geometry)
    return x.replace_feature(dispatch("sparse_pool", x.features, neighbours, sites.count, reduction), sites)


def sparse_max_pool(
    x: SparseTensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1
) -> SparseTensor:
    """The maximum over the inputs that exist, so it may be negative. The stride's default is the kernel's size."""
    return _pool(x, "max", kernel_size, stride or kernel_size, padding, dilation)


def sparse_avg_pool(
    x: SparseTensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1
) -> SparseTensor:
    """The mean over the inputs that exist. The stride's default is the kernel's size."""
    return _pool(x, "mean", kernel_size, stride or kernel_size, padding, dilation)


def _reduce(x: SparseTensor, index: Tensor, rows: int, count: Tensor | None, reduction: str) -> Tensor:
    base = x.features.new_zeros(rows, x.features.shape[1])
    return dispatch("scatter_rows", base, x.features, index, x.sites.count, count, reduction)


def sparse_global_pool(x: SparseTensor, reduction: str = "mean") -> Tensor:
    """[batch, C]: the "mean", "sum", "max" or "min" of each frame's rows, and zero for a frame without any."""
    indices = markers.in_batch(x.indices, x.batch_size) if torch.compiler.is_exporting() else x.indices
    return _reduce(x, indices[:, 0], x.batch_size, None, reduction)


def merge_sites(x: SparseTensor, reduction: str = "sum") -> SparseTensor:
    """One row for each distinct site, in their sorted order, with the "sum", "mean", "max" or "min" of its rows."""
    firsts, inverse, _, count = dispatch("unique_rows", x.indices, x.sites.count)
    firsts, count = counted(firsts, count)
    sites = x.sites.like(x.indices.index_select(0, firsts), count)
    return x.replace_feature(_reduce(x, inverse, firsts.shape[0], count, reduction), sites)


def sparse_add(first: SparseTensor, *others: SparseTensor) -> SparseTensor:
    """The sum on the union of the sites, which are sorted."""
    parts = (first, *others)
    if len({(x.sites.spatial_shape, x.sites.tensor_stride, x.batch_size, *x.features.shape[1:]) for x in parts}) > 1:
        raise Error("sparse_add takes tensors with the same grid, batch size and channels.")
    joined = first.replace_feature(
        torch.cat([x.features for x in parts]), first.sites.like(torch.cat([x.indices for x in parts]), None)
    )
    if not torch.compiler.is_exporting() and any(x.sites.count is not None for x in parts):  # In a CUDA graph.
        numbers = [(torch.arange(len(x.indices), device=x.indices.device), x.sites.count) for x in parts]
        joined = joined.select(torch.cat([rows < (len(rows) if count is None else count) for rows, count in numbers]))
    return merge_sites(joined)
