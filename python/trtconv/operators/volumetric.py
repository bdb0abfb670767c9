"""Plain and transposed convolution, normalisation, and the columns of a volume."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtconv.operators import convolution
from trtconv.operators.packing import CHANNEL_ALIGNMENT, Packing
from trtconv.operators.shapes import fixed, require, require_rank, require_shape, show, with_channels
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

_INPUTS = (Port("input", Role.FEATURES), Port("weight", Role.WEIGHTS), *convolution.FUSED_INPUTS)


def _depthwise_packing(weight: tuple[int, ...], group: int) -> Packing | None:
    """For a layer in which each channel is a group of its own."""
    if group == 1 or weight[:2] != (group, 1):
        return None
    return Packing(weight, (*range(1, len(weight)), 0), (1, *weight[2:], group))


def _resolve_conv(a: Arguments) -> Resolution:
    output, derived, packing = convolution.resolve_convolution(a, 4, 5)
    convolution.check_fusion(a, output)
    depthwise = _depthwise_packing(packing.view, a.group)
    return [output], derived | {"depthwise": int(depthwise is not None)}, depthwise or packing


CONV = Operator(
    "conv",
    _INPUTS,
    convolution.OUTPUT,
    {**convolution.WINDOW, "group": 1, **convolution.ACTIVATION},
    _resolve_conv,
    version=2,
)


@functools.lru_cache(maxsize=256)
def _phase_packing(
    weight: tuple[int, ...], group: int, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> Packing:
    """The weights of the plain convolution that plugins/ops/conv_transpose/conv_transpose.h describes."""
    channels, columns, *kernel = weight
    rank, taps = len(kernel), math.prod(kernel)
    # By phase, output channel and the plain convolution's tap: the place in the kernel, and whether there is one.
    place = np.arange(columns + -columns % CHANNEL_ALIGNMENT).reshape(*[1] * rank, -1, *[1] * rank)
    real = place < columns
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        spacing = 1 if stride == 1 else dilation
        count = (size - 1) * spacing // stride + 1
        reach = np.arange(stride)[:, None] + stride * np.arange(count)[::-1]
        reach = reach.reshape(
            [stride if i == axis else count if i == rank + 1 + axis else 1 for i in range(2 * rank + 1)]
        )
        place, real = place * size + reach // spacing, real & (reach % spacing == 0) & (reach // spacing < size)
    picks = np.where(real, place, columns * taps)
    shape = (group * math.prod(picks.shape[: rank + 1]), *picks.shape[rank + 1 :], channels // group)
    return Packing((group, channels // group, columns * taps), (0, 2, 1), shape, tuple(picks.ravel().tolist()))


def _resolve_conv_transpose(a: Arguments) -> Resolution:
    weight = convolution.fixed_weight(a, 4, 5)
    channels, columns, *kernel = weight
    rank = len(kernel)
    require_rank("input", a.input, len(weight))
    convolution.require_groups(a.group, "groups", channels, "input")
    require_shape("input", a.input, with_channels(a.input, channels))
    convolution.complete_window(a, rank)
    convolution.complete_list(a, "output_padding", rank, 0)
    sizes = []
    for axis, size in enumerate(a.input[2:]):
        stride, dilation, extra = a.strides[axis], a.dilations[axis], a.output_padding[axis]
        require(
            extra < max(stride, dilation), f"the output padding {extra} must be less than the stride or the dilation"
        )
        sizes.append(
            size * stride + (dilation * (kernel[axis] - 1) + 1 - stride + extra - a.pads[axis] - a.pads[rank + axis])
        )
    require(
        all(not isinstance(size, int) or size >= 1 for size in sizes), f"the output would have the size {show(sizes)}"
    )
    output = (a.input[0], columns * a.group, *sizes)
    convolution.check_fusion(a, output)
    depthwise = _depthwise_packing(weight, a.group)
    derived = {
        "kernel_shape": tuple(kernel),
        "input_channels": channels,
        "output_channels": output[1],
        "depthwise": int(depthwise is not None),
    }
    return [output], derived, depthwise or _phase_packing(weight, a.group, a.strides, a.dilations)


CONV_TRANSPOSE = Operator(
    "conv_transpose",
    _INPUTS,
    convolution.OUTPUT,
    {**convolution.WINDOW, "output_padding": (), "group": 1, **convolution.ACTIVATION},
    _resolve_conv_transpose,
    version=2,
)


def _resolve_group_norm(a: Arguments) -> Resolution:
    require_rank("input", a.input, 3, 4, 5)
    convolution.require_groups(a.groups, "groups", fixed("the channel count", a.input[1]), "input")
    convolution.check_fusion(a, a.input)
    return [a.input], {}, None


GROUP_NORM = Operator(
    "group_norm",
    (Port("input", Role.FEATURES), *convolution.FUSED_INPUTS),
    convolution.OUTPUT,
    {"groups": 1, "epsilon": 1e-5, **convolution.ACTIVATION},
    _resolve_group_norm,
    version=2,
)


def _resolve_group_statistics(a: Arguments) -> Resolution:
    require_rank("input", a.input, 3, 4, 5)
    convolution.require_groups(a.groups, "groups", fixed("the channel count", a.input[1]), "input")
    return [(a.input[0], a.groups)] * 2, {}, None


GROUP_STATISTICS = Operator(
    "group_statistics",
    (Port("input", Role.FEATURES),),
    (Port("mean", Role.FLOATS), Port("rstd", Role.FLOATS)),
    {"groups": 1, "epsilon": 1e-5, "unbiased": 0},
    _resolve_group_statistics,
)


# Only `build` makes the next two. Their outputs are optional too, and plugins/ops/fused_conv says which go together.
# A port of POSITIONS here is a volume that may also be linear FP32, as an engine's inputs and outputs are.
_NORM_INPUTS = (Port("norm_scale", Role.FLOATS, True), Port("norm_bias", Role.FLOATS, True))
_NORM_OUTPUTS = (Port("table", Role.FLOATS, True), Port("normalised", Role.FEATURES, True))
MOST_NORM_CHANNELS = 1024  # Of a channel norm.


def activation_of(part: str, attributes: Mapping[str, Any] = convolution.ACTIVATION) -> dict[str, Any]:
    """An activation's attributes, as a fused layer names them for one of its parts."""
    return {f"{part}_{name}": attributes.get(name, default) for name, default in convolution.ACTIVATION.items()}


FUSED_NORM = Operator(
    "fused_norm",
    (Port("input", Role.POSITIONS), *_NORM_INPUTS),
    _NORM_OUTPUTS,
    {"norm": "none", "norm_groups": 1, "norm_epsilon": 0.0, "norm_floor": 0.0, **activation_of("norm")},
)
FUSED_CONV = Operator(
    "fused_conv",
    (
        Port("input", Role.POSITIONS),
        Port("weight", Role.WEIGHTS),
        Port("scale", Role.FLOATS, True),
        Port("bias", Role.FLOATS, True),
        Port("residual", Role.POSITIONS, True),
        Port("input_table", Role.FLOATS, True),
        Port("second", Role.FEATURES, True),
        Port("second_table", Role.FLOATS, True),
        *_NORM_INPUTS,
        Port("norm_residual", Role.FEATURES, True),
    ),
    (Port("output", Role.POSITIONS, True), *_NORM_OUTPUTS),
    {
        **CONV.defaults,
        "input_channels": 0,
        "edge_pads": (0,) * 6,
        **activation_of("input"),
        **activation_of("second"),
        **FUSED_NORM.defaults,
    },
)


def fused_attributes(operator: Operator, given: Mapping[str, Any], types: Mapping[str, int]) -> dict[str, Any]:
    """Takes from `given` what the operator has. `types` has the ONNX type of each port that is present."""
    own = operator.node_attributes({name: given[name] for name in operator.defaults if name in given})
    outputs = tuple(types.get(port.name, 0) for port in operator.outputs)
    return own | {
        "arithmetic": given["arithmetic"],
        "input_types": operator.input_types(types),
        "output_types": outputs,
    }


def _resolve_vol2col(a: Arguments) -> Resolution:
    require_rank("input", a.input, 5)
    kernel = convolution.required_list(a, "kernel_shape", 3)
    return (
        [(a.input[0], a.input[1] * math.prod(kernel), math.prod(convolution.window_sizes(a, a.input[2:], kernel)))],
        {},
        None,
    )


VOL2COL = Operator(
    "vol2col",
    (Port("input", Role.FEATURES),),
    (Port("columns", Role.FEATURES),),
    {"kernel_shape": (), **convolution.WINDOW},
    _resolve_vol2col,
)


def _resolve_col2vol(a: Arguments) -> Resolution:
    require_rank("columns", a.columns, 3)
    kernel, size = (convolution.required_list(a, name, 3) for name in ("kernel_shape", "output_size"))
    channels = max(fixed("the channel count", a.columns[1]) // math.prod(kernel), 1)
    require_shape(
        "columns",
        a.columns,
        (a.columns[0], channels * math.prod(kernel), math.prod(convolution.window_sizes(a, size, kernel))),
    )
    return [(a.columns[0], channels, *size)], {}, None


COL2VOL = Operator(
    "col2vol",
    VOL2COL.outputs,
    convolution.OUTPUT,
    {"output_size": (), **VOL2COL.defaults},
    _resolve_col2vol,
)
