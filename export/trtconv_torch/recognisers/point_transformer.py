"""The parts of Point Transformer V3 that read the depth of its codes, or the sizes of its clouds, in Python."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtconv.errors import Error
from trtconv.signature import SIZE_SUFFIX
from trtconv_torch import markers
from trtconv_torch.library import dispatch
from trtconv_torch.ops import patch_attention, space_filling
from trtconv_torch.recognisers import scatters, versions
from trtconv_torch.recognisers.tables import method
from trtconv_torch.sparse_tensor import counted

_SERIALISED = ("serialized_code", "serialized_order", "serialized_inverse")
_PATCHES = "trtconv_patches"


def _is_given_offsets(point: Any, *args: Any, **kwargs: Any) -> bool:
    is_new = len(args) < 2 and not any(isinstance(each, type(point)) for each in args)
    return is_new and {"feat", "offset"} <= dict(*filter(None, args), **kwargs).keys()


@method("Point.__init__", applies=_is_given_offsets, accelerates=False, entries=("batch", "offset"))
def _begin(point: Any, *args: Any, **kwargs: Any) -> None:
    """The original reads the number of points from the offsets."""
    own: Any = next(kind for kind in reversed(type(point).__mro__) if kind.__name__ == "Point")
    super(own, point).__init__(*args, **kwargs)
    rows, offset = point["feat"].shape[0], point["offset"]
    markers.require(offset[-1] == rows, SIZE_SUFFIX, "the last offset must be the number of points")
    frames = (torch.arange(rows, device=offset.device)[:, None] >= offset).sum(1)
    if point.setdefault("batch", frames) is not frames:  # The original reads now one, and now the other.
        markers.require((point["batch"] == frames).all(), SIZE_SUFFIX, "`batch` must agree with `offset`")


def _sorted(code: Tensor, shuffles: bool, whose: str) -> dict[str, Tensor]:
    if shuffles and code.shape[0] > 1:
        raise Error(
            f"{whose} shuffles its orders at random, also in eval mode, and an engine cannot. Set `shuffle_orders` to "
            "False on the model and on each SerializedPooling, which the model's argument does not reach."
        )
    order = code.argsort(stable=True)
    inverse = torch.zeros_like(order).scatter(1, order, torch.arange(code.shape[1]).to(order).expand_as(order))
    return dict(zip(_SERIALISED, (code, order, inverse), strict=True))


@method("Point.serialization", accelerates=False, entries=("grid_coord", "batch", *_SERIALISED))
def _serialise(point: Any, order: Sequence[str] = "z", depth: Any = None, shuffle_orders: bool = False) -> None:
    if "grid_coord" not in point:
        shifted = point["coord"] - point["coord"].amin(0)
        point["grid_coord"] = torch.div(shifted, point["grid_size"], rounding_mode="trunc").int()
    cells = point["grid_coord"]
    depth = space_filling.depth_of(cells, depth)
    code = point["batch"].long() * 8**depth | space_filling.codes_at(cells, list(order), depth)
    point.update(_sorted(code, shuffle_orders, "the model"), serialized_depth=depth)


def _has_known_layers(module: Any, point: Any) -> bool:
    """Those that the stand-in does not call."""
    if module.enable_flash:
        return True
    is_plain = (type(module.softmax), type(module.attn_drop)) == (nn.Softmax, nn.Dropout) and module.softmax.dim == -1
    return is_plain and not (module.enable_rpe and versions.unknown_part(type(module.rpe).forward, "RPE.forward"))


@method(
    "SerializedAttention.forward", "order_index", "enable_flash", "qkv",
    applies=_has_known_layers, accelerates=False, entries=("feat",),
)  # fmt: skip
def _attend(module: Any, point: Any) -> Any:
    size = module.patch_size if module.enable_flash else module.patch_size_max
    if (first := point.setdefault(_PATCHES, (size, module.enable_flash))) != (size, module.enable_flash):
        raise Error(
            f"a SerializedAttention with patches of {size} reuses the padding that an earlier layer of its stage made "
            f"for patches of {first[0]}. Give the encoder and the decoder the same patch sizes."
        )
    relative = {"cells": point["grid_coord"], "table": module.rpe.rpe_table} if module.enable_rpe else {}
    rows = module.qkv(point["feat"]), point["serialized_order"][module.order_index], point["batch"]
    found = patch_attention(
        *rows, module.num_heads, size, scale=module.scale, equal_patches=not module.enable_flash, **relative
    )
    point["feat"] = module.proj_drop(module.proj(found))
    return point


@method(
    "SerializedPooling.forward", "stride", "reduce", "traceable",
    accelerates=False, entries=("feat", "coord", "grid_coord", "batch", "pooling_inverse", *_SERIALISED),
)  # fmt: skip
def _pool(module: Any, point: Any) -> Any:
    """A cloud that is too small for the stride stays as it is."""
    depth, levels = torch.as_tensor(point["serialized_depth"]).to(point["batch"].long()), math.ceil(module.stride) - 1
    levels = torch.where(depth < levels.bit_length(), 0, levels.bit_length())
    code = point["serialized_code"].div(8**levels, rounding_mode="trunc")
    digits = torch.stack([code[0].div(2**32, rounding_mode="trunc").int(), ((code[0] & 2**32 - 1) - 2**31).int()], 1)
    heads, cluster, _, count = dispatch("unique_rows", digits, None)
    heads = counted(heads, count)[0]

    def reduced(rows: Tensor, reduction: str) -> Tensor:
        found = scatters.scatter(reduction, rows, cluster, 0, None, heads.shape[0])
        return found if isinstance(found, Tensor) else found[0]

    pooled = type(point)(
        feat=reduced(module.proj(point["feat"]), module.reduce),
        grid_coord=point["grid_coord"].index_select(0, heads) // (2**levels).to(point["grid_coord"].dtype),
        serialized_depth=depth - levels,
        batch=point["batch"].index_select(0, heads),
        **_sorted(code.index_select(1, heads), module.shuffle_orders, "a SerializedPooling"),
        **({"coord": reduced(point["coord"], "mean")} if "coord" in point else {}),
        **{key: point[key] for key in ("condition", "context") if key in point},
        **({"pooling_inverse": cluster.long(), "pooling_parent": point} if module.traceable else {}),
    )
    for layer in (module.norm, module.act):
        pooled = pooled if layer is None else layer(pooled)
    pooled.sparsify()
    return pooled
