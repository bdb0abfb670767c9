"""Our nodes as standard ONNX, where that can say the same."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.graph.edit import Emitter
from trtconv.graph.kinds import INT64, NEEDS_FP32
from trtconv.graph.standard import standard_attention
from trtconv.operators.activations import ACTIVATIONS, NONE
from trtconv.operators.shapes import fixed
from trtconv.operators.spec import Arguments

OPSET = 19  # The first with DeformConv. Plain convolutions and norms expand in any opset.


def expand_all(model: ir.Model) -> None:
    """From the end, so that a list of active pixels goes with the last layer that reads it."""
    for node, _ in reversed(list(nodes.our_nodes(model))):
        if node.graph is not None:
            expand(model, node)


def expand(model: ir.Model, node: ir.Node) -> None:
    operator, emit = nodes.operator_of(node), Emitter(node)
    assert operator is not None
    resolved = nodes.resolve(node)
    a = Arguments(**resolved.attributes, **{port.name: nodes.get_input(node, port.name) for port in operator.inputs})
    a.shapes, a.opset, a.name = resolved.output_shapes, model.opset_imports.get(edit.STANDARD, 1), node.name
    with nodes.at_layer(node):
        if operator.name not in _EXPANSIONS:
            raise Error("standard ONNX cannot say this operator.")
        results = _EXPANSIONS[operator.name](emit, a)
    for old, new in zip(list(node.outputs), results if isinstance(results, tuple) else [results], strict=True):
        edit.substitute(old, new)


def _per_channel(emit: Emitter, a: Arguments, values: ir.Value, like: ir.Value) -> ir.Value:
    shape, array = [-1] + [1] * (len(a.shapes[0]) - 2), edit.constant(values)
    shaped = emit("Reshape", values, shape) if array is None else emit.constant(array.reshape(shape))
    return emit.cast(shaped, like.dtype or ir.DataType.FLOAT)


def _affine(emit: Emitter, a: Arguments, value: ir.Value, scale: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    for op_type, operand in (("Mul", scale), ("Add", bias)):
        value = value if operand is None else emit(op_type, value, _per_channel(emit, a, operand, value))
    return value


def gelu(emit: Emitter, x: ir.Value | None) -> ir.Value:
    return emit("Mul", emit("Mul", x, 0.5), emit("Add", emit("Erf", emit("Mul", x, math.sqrt(0.5))), 1.0))


def _activate(emit: Emitter, a: Arguments, value: ir.Value) -> ir.Value:
    value = value if a.residual is None else emit("Add", value, a.residual)
    if a.activation == NONE:
        return value
    if a.activation == "gelu" and a.opset < 20:
        return gelu(emit, value)
    if a.activation == "silu":  # Few runtimes have opset 24's Swish, and all fuse this form.
        return emit("Mul", value, emit("Sigmoid", value))
    activation = ACTIVATIONS[a.activation]
    return emit(activation.op_type, value, **({} if activation.alpha is None else {"alpha": a.alpha}))


def _window(a: Arguments) -> dict[str, Any]:
    return {"strides": a.strides, "pads": a.pads, "dilations": a.dilations}


def _convolve(emit: Emitter, a: Arguments, op_type: str, **more: Any) -> ir.Value:
    """The node that does the work keeps the layer's name."""
    own_bias = None if a.scale is not None or a.bias is None else emit.cast(a.bias, a.weight.dtype)
    inputs = [a.input, a.weight, *([a.offset, own_bias, a.mask] if op_type == "DeformConv" else [own_bias])]
    while inputs[-1] is None:
        inputs.pop()
    sums = emit(op_type, *inputs, **_window(a), group=a.group, **more)
    sums.producer().name = a.name  # type: ignore[union-attr]
    return sums if a.scale is None else _batch_norm(emit, a, sums)


def _batch_norm(emit: Emitter, a: Arguments, sums: ir.Value) -> ir.Value:
    """TensorRT fuses this into a convolution. After a 3D one, a Mul and an Add would be a kernel of their own."""
    channels, dtype = a.shapes[0][1], a.weight.dtype
    zeros, ones = (emit.constant(np.full(channels, number), dtype) for number in (0, 1))
    bias = zeros if a.bias is None else emit.cast(a.bias, dtype)
    return emit("BatchNormalization", sums, emit.cast(a.scale, dtype), bias, zeros, ones, epsilon=0.0)


def _deform_conv(emit: Emitter, a: Arguments) -> ir.Value:
    kernel = list(a.weight.shape[2:])
    a.offset = emit.cast(a.offset, a.weight.dtype)
    if a.joint_mask:
        end = a.offset_group * math.prod(kernel) * len(kernel)
        a.offset, a.mask = emit("Slice", a.offset, [0], [end], [1]), emit("Slice", a.offset, [end], [2**31], [1])
    if a.mask is not None:
        a.mask = emit.cast(emit("Sigmoid", a.mask) if a.mask_sigmoid else a.mask, a.weight.dtype)
        a.mask = a.mask if a.mask_gain == 1 else emit("Mul", a.mask, a.mask_gain)
    return _activate(emit, a, _convolve(emit, a, "DeformConv", offset_group=a.offset_group))


def _deform_sample(emit: Emitter, a: Arguments) -> ir.Value:
    """A depthwise DeformConv whose weights are one, with the taps and the axes in its order."""
    (height, width), channels, dtype = a.kernel_shape, a.shapes[0][3], a.input.dtype
    ours = [
        (y, x)
        for x in range(width)
        for y in range(height)
        if not (a.remove_center and (2 * y + 1, 2 * x + 1) == (height, width))
    ]
    places = list(itertools.product(range(height), range(width)))
    taps, groups = (
        np.array([ours.index(place) if place in ours else 0 for place in places]),
        np.arange(a.group)[:, None],
    )
    if a.mask is None:
        a.mask = emit(
            "Gather", a.offset, (groups * 3 * len(ours) + 2 * len(ours) + np.arange(len(ours))).ravel(), axis=3
        )
        first = groups * 3 * len(ours)
    else:
        first = groups * 2 * len(ours)
    offset = emit.cast(emit("Gather", a.offset, ((first + 2 * taps)[..., None] + [1, 0]).ravel(), axis=3), dtype)
    centres = np.multiply(a.dilations, np.subtract(a.kernel_shape, 1)) // 2
    drift = np.tile(((np.array(places) * a.dilations - centres) * (a.offset_scale - 1)).ravel(), a.group)
    offset = emit("Add", emit("Mul", offset, a.offset_scale), emit.constant(drift, dtype))
    mask = emit("Reshape", emit.cast(a.mask, dtype), [0, 0, 0, a.group, -1])
    mask = emit(
        "Reshape", emit("Gather", emit("Softmax", mask, axis=4) if a.softmax else mask, taps, axis=4), [0, 0, 0, -1]
    )
    weight = np.broadcast_to(
        np.reshape([place in ours for place in places], a.kernel_shape), (channels, 1, height, width)
    )
    input, offset, mask = (emit("Transpose", value, perm=[0, 3, 1, 2]) for value in (a.input, offset, mask))
    inputs = input, emit.constant(weight, dtype), offset, None, mask
    sums = emit("DeformConv", *inputs, group=channels, offset_group=a.group, **_window(a))
    return emit("Transpose", sums, perm=[0, 2, 3, 1])


def _masked_conv(emit: Emitter, a: Arguments) -> ir.Value:
    listing = a.pixels.producer()
    if nodes.operator_of(listing) is None:
        raise Error("its list of pixels does not come from a mask.")
    value = _convolve(emit, a, "Conv")
    if a.mean is not None:
        groups = emit("Concat", emit("Shape", a.mean), [-1], axis=0)
        mean, rstd = (emit.cast(emit("Reshape", part, [0, 0, 1]), a.weight.dtype) for part in (a.mean, a.rstd))
        normalised = emit("Mul", emit("Sub", emit("Reshape", value, groups), mean), rstd)
        value = _affine(emit, a, emit("Reshape", normalised, emit("Shape", value)), a.gamma, a.beta)
    return _activate(
        emit,
        a,
        emit("Where", emit.cast(listing.inputs[0], ir.DataType.BOOL), value, emit.constant(a.fill, value.dtype)),
    )


def _group_norm(emit: Emitter, a: Arguments) -> ir.Value:
    ones, zeros = (emit.constant(np.full(a.groups, number), a.input.dtype) for number in (1, 0))
    if a.groups == a.shapes[0][1]:
        value = emit("InstanceNormalization", a.input, ones, zeros, epsilon=a.epsilon)
    else:
        grouped = emit(
            "InstanceNormalization", emit("Reshape", a.input, [0, a.groups, -1]), ones, zeros, epsilon=a.epsilon
        )
        value = emit("Reshape", grouped, emit("Shape", a.input))
    return _activate(emit, a, _affine(emit, a, value, a.scale, a.bias))


def _group_statistics(emit: Emitter, a: Arguments) -> tuple[ir.Value, ir.Value]:
    emit.metadata = {NEEDS_FP32: "1"}
    grouped = emit("Reshape", emit.cast(a.input, ir.DataType.FLOAT), [0, a.groups, -1])
    mean = emit("ReduceMean", grouped, [2])
    count = emit("Sub", emit.cast(emit("Gather", emit("Shape", grouped), 2), ir.DataType.FLOAT), float(a.unbiased))
    variance = emit("Div", emit("ReduceSumSquare", emit("Sub", grouped, mean), [2], keepdims=0), count)
    return emit("Reshape", mean, [0, 0]), emit("Reciprocal", emit("Sqrt", emit("Add", variance, a.epsilon)))


def _vol2col(emit: Emitter, a: Arguments) -> ir.Value:
    channels, taps = fixed("its channel count", (edit.shape_of(a.input) or ())[1]), math.prod(a.kernel_shape)
    weight = emit.constant(
        np.tile(np.eye(taps).reshape(taps, 1, *a.kernel_shape), (channels, 1, 1, 1, 1)), a.input.dtype
    )
    return emit("Reshape", emit("Conv", a.input, weight, **_window(a), group=channels), [0, 0, -1])


def _col2vol(emit: Emitter, a: Arguments) -> ir.Value:
    return emit("Col2Im", a.columns, a.output_size, a.kernel_shape, **_window(a))


def _at_neighbours(emit: Emitter, a: Arguments, *maps: ir.Value) -> list[ir.Value]:
    """Which neighbours exist as [B, 1, K, N], and each map [B, C, N] at them as [B, C, K, N]."""
    neighbours, size = emit.cast(a.neighbours, INT64), emit("Gather", emit("Shape", a.neighbours), 2)
    exists = emit("And", emit("GreaterOrEqual", neighbours, 0), emit("Less", neighbours, size))
    indices = emit("Unsqueeze", emit("Where", exists, neighbours, 0), [3])
    gathered = [emit("GatherND", emit("Transpose", values, perm=[0, 2, 1]), indices, batch_dims=1) for values in maps]
    return [emit("Unsqueeze", exists, [1]), *(emit("Transpose", values, perm=[0, 3, 1, 2]) for values in gathered)]


def _flex_conv(emit: Emitter, a: Arguments) -> ir.Value:
    if a.transposed:
        raise Error("standard ONNX cannot say the transposed form.")
    exists, features, positions = _at_neighbours(emit, a, a.features, a.positions)
    steps = emit("Pad", emit("Sub", positions, emit("Unsqueeze", a.positions, [2])), [0, 0, 0, 0, 0, 1, 0, 0], 1.0)
    factors = emit("Mul", emit.cast(steps, a.weight.dtype), emit.cast(exists, a.weight.dtype))
    sums = emit(
        "Einsum", emit("Einsum", factors, features, equation="btkn,bckn->btcn"), a.weight, equation="btcn,otc->bon"
    )
    return _activate(emit, a, _affine(emit, a, sums, a.scale, a.bias))


def _flex_pool(emit: Emitter, a: Arguments) -> ir.Value:
    exists, features = _at_neighbours(emit, a, a.features)
    lowest, zero = (emit.constant(number, features.dtype) for number in (-np.inf, 0))
    any_exists = emit.cast(emit("ReduceMax", emit.cast(exists, ir.DataType.INT32), [2], keepdims=0), ir.DataType.BOOL)
    return emit("Where", any_exists, emit("ReduceMax", emit("Where", exists, features, lowest), [2], keepdims=0), zero)


def _knn(emit: Emitter, a: Arguments) -> ir.Value:
    """It holds all N x N distances, and needs at least k points."""
    emit.metadata = {NEEDS_FP32: "1"}
    steps = emit("Sub", emit("Unsqueeze", a.positions, [3]), emit("Unsqueeze", a.positions, [2]))
    distances = emit("ReduceSumSquare", steps, [1], keepdims=0)
    points = emit("Range", 0, emit("Gather", emit("Shape", a.positions), 2), 1)
    distances = emit(
        "Sub", distances, emit.cast(emit("Equal", emit("Unsqueeze", points, [1]), points), a.positions.dtype)
    )
    return emit.cast(emit.node("TopK", [distances, [a.k]], {"axis": 1, "largest": 0}, 2).outputs[1], ir.DataType.INT32)


def _bev_pool(emit: Emitter, a: Arguments) -> ir.Value:
    """It stores the product. A point that is skipped adds zeros to one more row."""
    if a.count is not None:
        raise Error("standard ONNX cannot say rows with a count.")
    rows = emit.constant([a.out_rows]) if a.like is None else emit("Shape", a.like)
    sizes = emit("Shape", a.depth), emit("Gather", emit("Shape", a.features), [0]), rows
    lists = [emit.cast(index, INT64) for index in (a.depth_index, a.feature_index, a.cells)]
    tests = [emit("And", emit("GreaterOrEqual", x, 0), emit("Less", x, n)) for x, n in zip(lists, sizes, strict=True)]
    exists = emit("And", emit("And", *tests[:2]), tests[2])
    bins, pixels, cells = (emit("Where", exists, x, n) for x, n in zip(lists, sizes, strict=True))
    weights = emit("Unsqueeze", emit("Gather", emit("Pad", a.depth, [0, 1]), bins), [1])
    products = emit("Mul", weights, emit("Gather", emit("Pad", a.features, [0, 0, 1, 0]), pixels))
    shape = emit("Concat", emit("Add", rows, 1), emit("Shape", a.features, start=1), axis=0)
    zeros = emit("Expand", emit.constant(0, a.features.dtype), shape)
    return emit("Slice", emit("ScatterND", zeros, emit("Unsqueeze", cells, [1]), products, reduction="add"), [0], rows)


_EXPANSIONS: dict[str, Callable[[Emitter, Arguments], Any]] = {
    "conv": lambda emit, a: _activate(emit, a, _convolve(emit, a, "Conv")),
    "conv_transpose": lambda emit, a: _activate(
        emit, a, _convolve(emit, a, "ConvTranspose", output_padding=a.output_padding)
    ),
    "deform_attention": standard_attention.expand,
    "camera_attention": standard_attention.expand_cameras,
    "bev_pool": _bev_pool,
    "deform_conv": _deform_conv,
    "deform_sample": _deform_sample,
    "masked_conv": _masked_conv,
    "group_norm": _group_norm,
    "group_statistics": _group_statistics,
    "vol2col": _vol2col,
    "col2vol": _col2vol,
    "flex_conv": _flex_conv,
    "flex_pool": _flex_pool,
    "knn": _knn,
}
