"""The layers of spconv 2, and of spconv 1 and its copies in mmcv and mmdet3d.

The model keeps its own SparseConvTensor. Its `indices` remember our sites, so that layers share maps and keys. The
count of real rows does not depend on that: the graph follows it through whatever the model does to its rows.
"""

import copy
import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtconv.errors import Error
from trtconv_torch.nn.sparse import keyed_sites, name_of, spconv_forward
from trtconv_torch.ops.sparse import geometry_of, sparse_add, sparse_global_pool
from trtconv_torch.recognisers import spconv1
from trtconv_torch.recognisers.tables import GLOBALS, Entry, method
from trtconv_torch.sparse_tensor import SparseTensor

_TENSOR_METHODS = ("find_indice_pair", "shadow_copy", "replace_feature")


def is_sparse(value: Any) -> bool:
    return (
        isinstance(value, SparseTensor)
        or type(value).__name__ == "SparseConvTensor"
        or hasattr(type(value), "_with_rows")
    )


def with_rows(example: Any, features: Tensor, indices: Tensor) -> Any:
    """A new sparse tensor of the example's class and grid."""
    if hasattr(example, "_with_rows"):
        return example._with_rows(features, indices)
    return type(example)(features, indices, example.spatial_shape, example.batch_size)


def with_features(theirs: Any, features: Tensor) -> Any:
    """A sparse tensor on the same sites."""
    if hasattr(theirs, "replace_feature"):
        return theirs.replace_feature(features)
    result = copy.copy(theirs)
    result.features = features
    return result


def _ours(theirs: Any) -> SparseTensor:
    x = SparseTensor(theirs.features, theirs.indices, theirs.spatial_shape, theirs.batch_size)
    sites = vars(theirs.indices).setdefault("trtconv_sites", x.sites)
    if sites.spatial_shape != x.sites.spatial_shape:  # The model made a tensor with these sites on another grid.
        x.sites.count, x.sites.first, sites = sites.count, sites.first, x.sites
    x.sites, x.keyed = sites, theirs.indice_dict
    return x


def _theirs(x: SparseTensor, like: Any) -> Any:
    result = copy.copy(like)
    vars(result)["features" if _is_version_1(like) else "_features"] = x.features
    result.indices, result.spatial_shape, result.indice_dict = x.indices, x.spatial_shape, x.keyed
    vars(x.indices)["trtconv_sites"] = x.sites
    return result


def _is_version_1(theirs: Any) -> bool:
    return "_features" not in vars(theirs)


def _refuse(module: Any, what: str) -> Error:
    return Error(f"the layer '{name_of(module)}' is {what}, which trtconv does not have.")


def _weight(module: Any) -> Tensor:
    """As spconv 2.2 stores it. In 2.1, the algorithm "Native" has the kernel's axes first."""
    home = next(kind for kind in type(module).__mro__ if kind.__name__ == "SparseConvolution")
    settings = vars(sys.modules[home.__module__])
    if settings.get("FILTER_HWIO"):
        raise _refuse(module, "a sparse convolution with SPCONV_FILTER_HWIO")
    is_native = str(module.algo).endswith("Native") and not settings.get("ALL_WEIGHT_IS_KRSC")
    return module.weight.movedim(-2, 0) if is_native and not module.conv1x1 else module.weight


@method("SparseConvolution.forward", "subm", "indice_key", "kernel_size", argument_methods=_TENSOR_METHODS)
def _convolution(module: Any, input: Any, add_input: Any = None) -> Any:
    if _is_version_1(input):
        return _theirs(spconv1.convolve(_ours(input), module), input)
    activation = str(getattr(module, "act_type", "None")).rpartition(".")[2].removesuffix("_")
    if activation not in ("None", "ReLU", "LeakyReLU"):
        raise _refuse(module, f"a sparse convolution with a fused {activation}")
    if activation != "None" and add_input is not None:
        raise _refuse(module, f"a sparse convolution with a fused {activation} both before and after its sum")
    x = spconv_forward(_ours(input), module, _weight(module))
    features = x.features if add_input is None or module.conv1x1 else x.features + add_input.features
    if activation != "None":
        features = features.relu() if activation == "ReLU" else functional.leaky_relu(features, module.act_alpha)
    return _theirs(x.replace_feature(features), input)


def _pool(module: Any, input: Any, reduction: str) -> SparseTensor:
    x = _ours(input)
    x, sites, neighbours = keyed_sites(
        x, module, geometry_of(x, module.kernel_size, module.stride, module.padding, module.dilation)
    )
    return x.replace_feature(torch.ops.trtconv.sparse_pool(x.features, neighbours, sites.count, reduction), sites)


@method("SparseMaxPool.forward", "subm", "kernel_size", argument_methods=_TENSOR_METHODS)
def _max_pool(module: Any, input: Any) -> Any:
    if not _is_version_1(input):
        return _theirs(_pool(module, input, "max"), input)
    if module.subm and set(module.dilation) != {1}:
        raise _refuse(module, "a dilated submanifold pool of spconv 1")
    x = _pool(module, input, "max")
    return _theirs(x.replace_feature(x.features.relu()), input)  # It starts each maximum at zero.


@method("SparseAvgPool.forward", "subm", "kernel_size", argument_methods=_TENSOR_METHODS)
def _average_pool(module: Any, input: Any) -> Any:
    return _theirs(_pool(module, input, "mean"), input)


@method("SparseGlobalMaxOrAvgPool.forward", "is_mean")
def _global_pool(module: Any, input: Any) -> Tensor:
    if module.is_mean:
        raise Error(
            f"the layer '{name_of(module)}' is spconv's global average pool, which in spconv 2.3 gives the first "
            "channel's mean alone. Use trtconv_torch.ops.sparse_global_pool, or `x.features.mean(0)` for one frame."
        )
    return sparse_global_pool(_ours(input), "max")


def _add(*parts: Any) -> Any:
    result = _theirs(sparse_add(*map(_ours, parts)), parts[0])
    result.indice_dict = {}
    return result


for _name in ("sparse_add", "sparse_add_hash_based"):
    GLOBALS[_name] = Entry(_add)


@method("SparseConvTensor.dense")
def _dense(tensor: Any, channels_first: bool = True) -> Tensor:
    return _ours(tensor).dense(channels_first)


@method("SparseConvTensor.from_dense")
def _from_dense(kind: Any, x: Tensor) -> Any:
    found = SparseTensor.from_dense(x)
    return kind(found.features, found.indices, found.spatial_shape, found.batch_size)


@method("SparseConvTensor.sparity", accelerates=False)
def _share_of_sites(tensor: Any) -> Any:
    """Their own divides by a number of NumPy's, which would fix the number of rows."""
    return tensor.indices.shape[0] / (math.prod(map(int, tensor.spatial_shape)) * int(tensor.batch_size))
