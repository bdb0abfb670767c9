"""The convolutions' gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtconv.operators.sparse import SPARSE_CONV
from trtconv.operators.spec import Arguments
from trtconv_torch import kernels
from trtconv_torch.gradients.launching import Gradients, channels_last, dense, launch, positions_for, sums_like
from trtconv_torch.reference.masked import is_active

# The columns are held a third at a time, but within these bounds. Each chunk costs the host three launches.
COLUMN_BYTES = 16 * 2**20, 128 * 2**20


def _through_columns(
    rows: Tensor, weight: Tensor, exchange: Callable[[int, Tensor], None], of_weight: bool
) -> Tensor | None:
    """The gradient of `weight` [groups, outputs, width], from that of the output's `rows` [rows, groups * outputs].

    `exchange` takes a chunk's first row and the gradient of its columns, and puts the columns in their place.
    """
    groups, _, width = weight.shape
    size = len(rows) * groups * width * rows.element_size()
    chunks = max(min(3, -(-size // COLUMN_BYTES[0])), -(-size // COLUMN_BYTES[1]))
    step, total = -(-len(rows) // chunks), None
    # cuBLAS splits a long sum only where there is no batch.
    product: Any = torch.mm if groups == 1 else torch.bmm
    matrices = weight[0] if groups == 1 else weight
    wide = {} if rows.dtype == torch.float32 else {"out_dtype": torch.float32}
    for index, part in enumerate(rows.split(step) if chunks > 1 else [rows]):
        part = part if groups == 1 else part.unflatten(1, (groups, -1)).transpose(0, 1)
        columns = product(part, matrices)
        exchange(index * step, columns[None] if groups == 1 else columns)
        if of_weight:
            share = product(part.mT, columns, **wide)
            total = share if total is None else total.add_(share)
        del columns
    return total


def _of_bias(gradient: Tensor, wanted: Sequence[str]) -> Tensor | None:
    return gradient.sum([0, *range(2, gradient.dim())], dtype=torch.float32) if "bias" in wanted else None


def _positions(maps: Tensor | None, input: Tensor) -> Tensor | None:
    """In a type and a layout that the kernel reads."""
    if maps is None:
        return None
    maps = positions_for(input, maps)
    return maps if maps.movedim(1, -1).is_contiguous() else maps.contiguous()


def deform_conv(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    input, weight = channels_last(a.input), a.weight.movedim(1, -1)
    offset, mask = (_positions(maps, input) for maps in (a.offset, a.mask))
    sums = sums_like(input, "input" in wanted)
    found = {name: torch.empty_like(maps) for name, maps in (("offset", offset), ("mask", mask)) if name in wanted}  # type: ignore[arg-type]
    window = {name: tuple(getattr(a, name)) for name in ("strides", "pads", "dilations")}

    def exchange(first: int, columns: Tensor) -> None:
        tensors = input, offset, mask, columns, sums, found.get("offset"), found.get("mask")
        launch(
            "deform_conv",
            *tensors,
            **window,
            offset_group=a.offset_group,
            kernel_shape=tuple(a.weight.shape[2:]),
            first_row=first,
        )

    rows = channels_last(gradient).flatten(0, -2)
    total = _through_columns(rows, weight.reshape(a.group, len(weight) // a.group, -1), exchange, "weight" in wanted)
    return {
        "input": None if sums is None else sums.movedim(-1, 1),
        "weight": None if total is None else total.view(weight.shape).movedim(-1, 1),
        "bias": _of_bias(gradient, wanted),
        **found,
    }


def sparse_conv(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    features, neighbours = dense(a.features), a.map.contiguous()
    if a.count is not None:
        gradient = gradient.where((torch.arange(len(gradient), device=gradient.device) < a.count)[:, None], 0)

    if features.element_size() == 2 and not any(size % 8 for size in a.weight.shape[::2]):
        return _sparse_without_columns(a, features, neighbours, dense(gradient), wanted)
    sums = sums_like(features, "features" in wanted)

    def exchange(first: int, columns: Tensor) -> None:
        launch("sparse_conv", features, neighbours, a.count, columns, sums, first_row=first)

    total = _through_columns(gradient, a.weight.flatten(1)[None], exchange, "weight" in wanted)
    of_weight = None if total is None else total.view(a.weight.shape)
    return {"features": sums, "weight": of_weight, "bias": _of_bias(gradient, wanted)}


def _sparse_without_columns(
    a: Arguments, features: Tensor, neighbours: Tensor, gradient: Tensor, wanted: Sequence[str]
) -> Gradients:
    found: Gradients = {"weight": sums_like(a.weight, "weight" in wanted), "bias": _of_bias(gradient, wanted)}
    if "weight" in wanted:
        launch("sparse_weight", features, neighbours, a.count, gradient, found["weight"])
    if "features" in wanted:
        inverse = neighbours.new_empty(len(neighbours), len(features))
        launch("invert_map", neighbours, a.count, inverse)
        found["features"] = kernels.run(SPARSE_CONV, [gradient, inverse, a.weight.transpose(0, 2)], {})[0].float()
        launch("repeated_sites", neighbours, a.count, inverse, gradient, a.weight.contiguous(), found["features"])
    return found


def flex_conv(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    """The transposed layer's gradient gathers as the plain layer does, so there the two sides change places."""
    sides = (gradient, a.features) if a.transposed else (a.features, gradient)
    source, rows = channels_last(sides[0]), channels_last(sides[1]).flatten(0, 1)
    weight = a.weight.transpose(0, 2) if a.transposed else a.weight
    matrix, positions, neighbours = weight.flatten(1), a.positions.float().contiguous(), a.neighbours.contiguous()
    sums = sums_like(source, "features" in wanted and not a.transposed)
    of_positions = sums_like(positions, "positions" in wanted)
    of_rows = rows.new_empty(rows.shape) if "features" in wanted and a.transposed else None

    def exchange(first: int, columns: Tensor) -> None:
        launch("flex_conv", source, positions, neighbours, columns, sums, of_positions, first_row=first)
        if of_rows is not None:
            torch.mm(columns[0], matrix.T, out=of_rows[first : first + columns.shape[1]])

    total = _through_columns(rows, matrix[None], exchange, "weight" in wanted)
    of_features = sums if of_rows is None else of_rows.unflatten(0, source.shape[:2])
    return {
        "features": None if of_features is None else of_features.mT,
        "weight": None if total is None else total.view(weight.shape).transpose(0, 2 if a.transposed else 0),
        "positions": of_positions,
        "bias": _of_bias(gradient, wanted),
    }


def conv(a: Arguments, gradient: Tensor, wanted: Sequence[str], transposed: bool = False) -> Gradients:
    """PyTorch's own."""
    rank = a.input.dim() - 2
    window = a.strides, a.pads[:rank], a.dilations, transposed, a.output_padding if transposed else [0] * rank
    needs = ["input" in wanted, "weight" in wanted, False]
    found = torch.ops.aten.convolution_backward(
        gradient, a.input, a.weight, None, *window, getattr(a, "group", 1), needs
    )
    return {"input": found[0], "weight": found[1], "bias": _of_bias(gradient, wanted)}


def conv_transpose(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    return conv(a, gradient, wanted, transposed=True)


def masked_conv(a: Arguments, gradient: Tensor, wanted: Sequence[str]) -> Gradients:
    return conv(a, gradient.where(is_active(a), 0), wanted)
