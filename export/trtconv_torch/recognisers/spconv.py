"""The layers of spconv 2, and of the copies of spconv 1 in mmcv and mmdet3d.

The model keeps its own SparseConvTensor. Its `indices` remember our sites, so that layers share maps and keys. The
count of real rows does not depend on that: the graph follows it through whatever the model does to its rows.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch.nn.sparse import keyed_sites, spconv_forward
from trtconv_torch.ops.sparse import geometry_of, sparse_add, sparse_global_pool
from trtconv_torch.recognisers.tables import GLOBALS, METHODS, layer
from trtconv_torch.sparse_tensor import Rulebook, SparseTensor


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseTensor) or type(value).__name__ == "SparseConvTensor" or hasattr(value, "_with_rows")


def with_rows(example: Any, features: Tensor, indices: Tensor) -> Any:
    """A new sparse tensor of the example's class and grid."""
    if hasattr(example, "_with_rows"):
        return example._with_rows(features, indices)
    return type(example)(features, indices, example.spatial_shape, example.batch_size)


def has_outdated_maps(value: Any) -> bool:
    """Whether indices were edited in place under a key, so that a layer's result depends on more than its rows."""
    books = getattr(value, "indice_dict", {}).values()
    return any(
        isinstance(book, Rulebook) and book.versions != (book.inputs.version, book.outputs.version) for book in books
    )


def _ours(theirs: Any) -> SparseTensor:
    x = SparseTensor(theirs.features, theirs.indices, theirs.spatial_shape, theirs.batch_size)
    sites = vars(theirs.indices).setdefault("trtconv_sites", x.sites)
    if sites.spatial_shape != x.sites.spatial_shape:  # The model made a tensor with these sites on another grid.
        x.sites.count, x.sites.first, sites = sites.count, sites.first, x.sites
    x.sites, x.keyed = sites, theirs.indice_dict
    return x


def _theirs(x: SparseTensor, like: Any) -> Any:
    result = copy.copy(like)
    vars(result)["_features" if "_features" in vars(like) else "features"] = x.features
    result.indices, result.spatial_shape, result.indice_dict = x.indices, x.spatial_shape, x.keyed
    vars(x.indices)["trtconv_sites"] = x.sites
    return result


def _refuse(module: Any, what: str) -> Error:
    return Error(f"the layer '{module.export_name}' is {what}, which trtconv does not have.")


@layer("SparseConvolution", "subm", "indice_key", "kernel_size")
def _convolution(module: Any, input: Any, add_input: Any = None) -> Any:
    activation = str(getattr(module, "act_type", "None")).rpartition(".")[2]
    if activation not in ("None", "None_", "ReLU", "LeakyReLU"):
        raise _refuse(module, f"a sparse convolution with a fused {activation}")
    weight, old_shape = module.weight, (*module.kernel_size, module.in_channels, module.out_channels)
    if not hasattr(module, "algo") or (
        weight.shape == old_shape and weight.shape[0] != module.out_channels
    ):  # spconv 1.
        weight = weight if module.conv1x1 and set(module.stride) == {1} else weight.movedim(-1, 0)
    x = spconv_forward(_ours(input), module, weight)
    features = x.features if add_input is None else x.features + add_input.features
    if activation.endswith("ReLU"):
        features = (
            torch.relu(features) if activation == "ReLU" else torch.nn.functional.leaky_relu(features, module.act_alpha)
        )
    return _theirs(x.replace_feature(features), input)


def _pool(module: Any, input: Any, reduction: str) -> SparseTensor:
    vars(module).setdefault("indice_key", None)
    x = _ours(input)
    x, sites, neighbours = keyed_sites(
        x, module, geometry_of(x, module.kernel_size, module.stride, module.padding, module.dilation)
    )
    return x.replace_feature(torch.ops.trtconv.sparse_pool(x.features, neighbours, sites.count, reduction), sites)


@layer("SparseMaxPool", "subm", "kernel_size")
def _max_pool(module: Any, input: Any) -> Any:
    x = _pool(module, input, "max")
    # spconv 1, and spconv 2 on a CPU, start each maximum at zero. Models pool after a ReLU, where that cannot show.
    return _theirs(x if hasattr(module, "algo") else x.replace_feature(x.features.relu()), input)


@layer("SparseAvgPool", "subm", "kernel_size")
def _average_pool(module: Any, input: Any) -> Any:
    return _theirs(_pool(module, input, "mean"), input)


@layer("SparseGlobalMaxOrAvgPool", "is_mean")
def _global_pool(module: Any, input: Any) -> Tensor:
    if module.is_mean:
        raise Error(
            f"the layer '{module.export_name}' is spconv's global average pool, which in spconv 2.3 gives the first "
            "channel's mean alone. Use trtconv_torch.ops.sparse_global_pool, or `x.features.mean(0)` for one frame."
        )
    return sparse_global_pool(_ours(input), "max")


def _add(*parts: Any) -> Any:
    result = _theirs(sparse_add(*map(_ours, parts)), parts[0])
    result.indice_dict = {}
    return result


@layer("AddTableMisaligned")
def _add_table(_: Any, input: Any) -> Any:
    return _add(*input)


def _from_dense(kind: Any, x: Tensor) -> Any:
    found = SparseTensor.from_dense(x)
    return kind(found.features, found.indices, found.spatial_shape, found.batch_size)


METHODS["SparseConvTensor"] = {
    "dense": lambda tensor, channels_first=True: _ours(tensor).dense(channels_first),
    "from_dense": classmethod(_from_dense),  # type: ignore[dict-item]
    "sparity": property(lambda _: 0.0),
}
for _name in ("sparse_add", "sparse_add_hash_based"):
    GLOBALS[_name] = lambda original: _add if getattr(original, "__module__", "").startswith("spconv.") else original
