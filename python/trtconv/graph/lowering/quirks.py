"""Where a TensorRT misreads or refuses valid ONNX, and what is done about it.

The findings are from the parser's source (onnx-tensorrt 8.5, 10.0, 10.3, 10.10 and 10.15, and its changelog for the
releases between), from reports to NVIDIA, and from builds with TensorRT 8.5 and TensorRT-RTX 1.7.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import onnx
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, inference, nodes
from trtconv.graph.folding.constants import fold_constants
from trtconv.graph.kinds import FLOAT, HALF, INT64, REDUCTIONS
from trtconv.graph.lowering import (
    affine_grids,
    antialiasing,
    integers,
    norms,
    rewrites,
    rtx,
    sampling,
    tensorrt8,
    uint8,
    unsigned,
)
from trtconv.graph.lowering.site import Site
from trtconv.graph.rows.engines import OBSTACLE
from trtconv.graph.rows.selecting import LARGEST_K

# What a graph is prepared for. A file for ANY may go to 10 or 11, so it gets the rewrites of both.
TRT8, TRT10, TRT11, RTX, ANY = "trt8", "trt10", "trt11", "rtx", "any"
_ALL = (TRT8, TRT10, TRT11, RTX)
_SEEN = (TRT8, TRT10, RTX)  # TensorRT 11 is left to refuse for itself what could not be checked against it.
_OURS = ("our nodes",)
_BF16 = ir.DataType.BFLOAT16
_NEWEST_OPSET = 24  # That a parser is known to read.
CUT = "cut the graph before it with `trtconv convert --outputs`"
Test = Callable[[ir.Node, Site], bool]


@dataclass(frozen=True)
class Quirk:
    op_types: tuple[str, ...]  # Empty for any node.
    targets: tuple[str, ...]  # All of them, where the rewrite costs nothing.
    finding: str
    applies: Test
    rewrite: Callable[[ir.Node, Site], object] | None = None
    way_out: str = ""  # For the user, where there is no rewrite.
    plugin: str = ""  # The parser does take the node if this plugin is loaded.


def _always(_: ir.Node, __: Site) -> bool:
    return True


def _has(name: str, *values: object) -> Test:
    return lambda node, _: name in node.attributes and (not values or node.attributes[name].value in values)


def _lacks(name: str) -> Test:
    return lambda node, _: name not in node.attributes


def _holds(dtype: ir.DataType) -> Test:
    return lambda node, _: edit.inputs_of(node)[0].dtype == dtype


def _state(**attributes: object) -> Callable[[ir.Node, Site], None]:
    return lambda node, _: edit.set_attributes(node, **attributes)


def _raises(is_integer: bool) -> Test:
    """Whether it is an integer's or a float's power, with an integer exponent."""
    return lambda node, _: [x.dtype and x.dtype.is_integer() for x in edit.inputs_of(node)] == [is_integer, True]


def _is_signed(node: ir.Node, _: Site) -> bool:
    return edit.inputs_of(node)[0].dtype not in unsigned.UNSIGNED


def _is_plain_resize(node: ir.Node, _: Site) -> bool:
    return "axes" in node.attributes and node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"


def _has_large_k(node: ir.Node, _: Site) -> bool:
    k = node.attributes.get_int("k") or (edit.integers(node, 1, "") or [0])[0]
    return k > LARGEST_K


def _has_newer_attribute(node: ir.Node, site: Site) -> bool:
    if site.opset <= _NEWEST_OPSET or node.domain != edit.STANDARD or not onnx.defs.has(node.op_type, _NEWEST_OPSET):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, opset).attributes for opset in (_NEWEST_OPSET, site.opset))
    added = node.attributes.keys() & (new.keys() - old.keys())
    return not all(tensorrt8.changes_nothing(node, name, new[name].default_value) for name in added)


_ACCUMULATES = _has("reduction", "add", "mul", "max", "min")
_RECURRENT = ("GRU", "LSTM", "RNN")
_WITHOUT_BF16 = (
    "ConvTranspose", "GlobalLpPool", "GridSample", "HardSwish", "InstanceNormalization", "IsInf",
    "LpNormalization", "LpPool", "Mean", "MeanVarianceNormalization", "Mish", "NonMaxSuppression",
    "RoiAlign", "Shrink",
)  # fmt: skip

# fmt: off
_UNSIGNED = Quirk(unsigned.OP_TYPES, _ALL, "No parser has shifts, or unsigned integers of more than 8 bits.",
                  unsigned.needs_signs, unsigned.hold_signed)
QUIRKS = (
    # Misread in silence.
    Quirk(("GridSample",), (TRT8,), "With a cubic GridSample in it, an engine of 8.5 was off by half.",
          _has("mode", "cubic", "bicubic"), sampling.expand_grid_sample),
    Quirk(("GridSample",), _ALL, "Up to 11.1, opset 20's modes 'linear' and 'cubic' are sampled as nearest.",
          _has("mode", "linear", "cubic"), rewrites.respell_grid_sample),
    Quirk(("Trilu",), _ALL, "Without `upper`, the parser takes the lower triangle. ONNX takes the upper.",
          _lacks("upper"), _state(upper=1)),
    Quirk(("RoiAlign",), _ALL, "Without `sampling_ratio`, the parser takes 1. ONNX takes 0, which adapts to the box.",
          _lacks("sampling_ratio"), _state(sampling_ratio=0)),
    Quirk(("QuantizeLinear", "DequantizeLinear"), _ALL, "Up to 10.10, the default `axis` is 0. ONNX's is 1.",
          lambda node, _: "axis" not in node.attributes and edit.shape_of(node.inputs[1]) not in ((), (1,)),
          _state(axis=1)),
    Quirk(_RECURRENT, _ALL, "`layout` is ignored.", _has("layout", 1), rewrites.put_time_first),
    Quirk(("GlobalLpPool",), _ALL, "The parser leaves out the Abs.",
          lambda node, _: node.attributes.get_int("p", 2) % 2 == 1, rewrites.expand_norm_pool),
    Quirk(("Resize",), _ALL, "With 'tf_half_pixel_for_nn', `nearest_mode` is ignored.",
          lambda node, _: {"tf_half_pixel_for_nn", "floor"} <= set(edit.attributes_of(node).values()),
          _state(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")),
    Quirk(("LogSoftmax",), _ALL, "The parser takes the Log of a Softmax, which is -inf where that underflows.",
          _always, rewrites.stable_log_softmax),
    Quirk(REDUCTIONS, _ALL, "With `noop_with_empty_axes`, the parser also skips the square, Abs or Log.",
          rewrites.reduces_nothing, rewrites.reduce_one_element),
    Quirk(("ReduceLogSumExp",), _ALL, "The parser takes Exp first, which overflows from 89 on, and in FP16 from 12.",
          lambda node, _: edit.integers(node, 1, "axes") is not None, rewrites.stable_log_sum_exp),
    Quirk(("GroupNormalization",), (TRT10, TRT11, RTX), "Up to 10.8, opset 21's scale is taken to be for each group.",
          lambda _, site: site.opset >= 21, norms.group_norm_as_instance_norm),
    # Refused, but the same can be said in another way.
    Quirk(("Attention", "CenterCropPad", "RotaryEmbedding", "Swish"), _ALL,
          "They come in 10.14 or later, if at all, and Attention builds only with a flag on its layer.",
          _always, rewrites.call_definition),
    Quirk(("Conv", "ConvTranspose"), _ALL, "Up to 10.3, a layer whose weight is computed needs `kernel_shape`.",
          rewrites.lacks_kernel_shape,
          lambda node, _: edit.set_attributes(node, kernel_shape=(edit.shape_of(node.inputs[1]) or ())[2:])),
    Quirk(("Gemm",), _ALL, "`alpha` and `beta` become FP32 constants whatever its type.",
          lambda node, _: any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta")),
          rewrites.scale_apart),
    Quirk(_RECURRENT, _ALL, "A state that is left out becomes an FP32 constant whatever its type.",
          lambda node, _: not edit.input_at(node, 5) or (node.op_type == "LSTM" and not edit.input_at(node, 6)),
          rewrites.add_zero_states),
    Quirk(("Clip",), _ALL, "In half precision, RTX prints a warning for each missing bound, past its logger.",
          lambda node, _: node.outputs[0].dtype in (HALF, _BF16) and len([*edit.inputs_of(node), *node.attributes]) < 3,
          rewrites.expand_clip),
    Quirk(("ArgMax", "ArgMin"), _ALL, "A vector is refused.",
          lambda node, _: edit.rank_of(node.inputs[0]) == 1, rewrites.search_as_row),
    _UNSIGNED,
    Quirk(integers.BITWISE, (TRT10, TRT11, RTX), "No parser has them.", _is_signed, integers.expand_bitwise),
    Quirk(integers.BITWISE, (TRT8,), "No parser has them, and 8 has only 32 bits.",
          _is_signed, partial(integers.expand_bitwise, widest=ir.DataType.INT32)),
    Quirk(("CumSum",), (TRT8, TRT10), "Before 10.8, it is a loop with a turn for each element.",
          integers.is_long_count, integers.sum_by_doubling),
    Quirk(("Pow",), _ALL, "Before 10.12, an integer base is refused.", _raises(True), integers.expand_power),
    Quirk(("ScatterND",), _ALL, "Up to 10.8, any `reduction` is refused, even 'none'.",
          _has("reduction", "none"), lambda node, _: node.attributes.pop("reduction")),
    Quirk(("Pow",), _ALL, "Up to 10.7, an integer exponent is refused.", _raises(False), rewrites.cast_exponent),
    Quirk(("Resize",), _ALL, "Antialiasing is refused.",
          antialiasing.has_fixed_weights, antialiasing.resize_by_taps),
    Quirk(("Resize",), _ALL, "8 ignores `axes`, and 10.0 refuses them with computed scales.",
          _is_plain_resize, rewrites.resize_every_axis),
    Quirk(("ReduceMax", "ReduceMin"), _ALL, "Booleans are refused.",
          _holds(ir.DataType.BOOL), partial(rewrites.compute_in, narrow=ir.DataType.BOOL, wide=ir.DataType.INT32)),
    Quirk(uint8.OP_TYPES, _ALL, "UINT8 is refused, except in a Cast at the network's edge.",
          uint8.needs_widening, uint8.widen),
    Quirk(("Col2Im",), _ALL, "No parser has it.", lambda node, _: edit.constant(node.inputs[2]) is not None,
          rewrites.expand_col2im),
    Quirk(("ConvTranspose",), (RTX,), "With both strides and dilations, it fails an internal check.",
          rewrites.is_strided_and_dilated, rewrites.dilate_weight),
    Quirk(_WITHOUT_BF16, _ALL, "A strongly typed network has no BF16 for these, in some releases or in all.",
          _holds(_BF16), partial(rewrites.compute_in, narrow=_BF16, wide=FLOAT)),
    Quirk(("IsInf", "Mean", "MeanVarianceNormalization"), _ALL, "Their constants are FP32 whatever their type.",
          _holds(HALF), partial(rewrites.compute_in, narrow=HALF, wide=FLOAT)),
    Quirk(("Celu",), _ALL, "In FP16, the parser fails on its own constants.", _always, rewrites.expand_celu),
    Quirk(("RMSNormalization",), _ALL, "It comes in 10.15.", _always, norms.expand_norm),
    Quirk(("IsInf",), (TRT8,), "It comes in 8.6.", _always, rewrites.expand_is_inf),
    Quirk(("AffineGrid",), _ALL, "No parser has it.", sampling.has_known_axes, sampling.expand_affine_grid),
    Quirk(("GridSample",), (TRT8, TRT10, TRT11), "8.5 and 10.6 sample only images, not volumes.",
          sampling.is_volume_sample, sampling.expand_grid_sample),
    Quirk(("MatMul",), (RTX,), "The builder crashes on a product that makes a grid, with a Conv after the sampler.",
          affine_grids.makes_grid, affine_grids.as_sum),
    # TensorRT-RTX fails an internal check on these. TensorRT 11 seems to compile plugins in the same way.
    Quirk(("Concat",), (TRT11, RTX), "Channels-last volumes of plugins cannot be joined, as a U-Net's skips are.",
          rtx.joins_plugin_volumes, rtx.join_channels_last),
    Quirk(_OURS, (TRT11, RTX), "A plugin cannot be inside a Loop or Scan.",
          rtx.is_optional_in_loop, rtx.use_native_layer),
    Quirk(_OURS, _ALL, "A plugin inside an If fails on RTX and on 8.5, and was seen to build nowhere.",
          rtx.is_in_branch, rtx.hoist),
    Quirk(("If",), (TRT8, TRT10), "The parser confuses a branch's layers where one's name starts another's.",
          rewrites.has_prefixed_names, rewrites.end_names),
    # Refused, and there is no other way to say it.
    Quirk(_OURS, (RTX,), "a plugin inside a Loop or Scan", rtx.is_in_loop,
          way_out="Unroll the loop, or use TensorRT 10."),
    Quirk((), (TRT10, TRT11, RTX), f"it with an attribute from after opset {_NEWEST_OPSET}, which it may ignore",
          _has_newer_attribute, way_out=f"Export the model at opset {_NEWEST_OPSET} or earlier."),
    Quirk((), _ALL, "it on unsigned integers of more than 8 bits",
          lambda node, _: any(value.dtype in unsigned.UNSIGNED for value in node.outputs),
          way_out="Use signed integers, and multiply or divide by a power of two."),
    Quirk(("ConvTranspose",), _SEEN, "it with `auto_pad` beside `output_padding` or `output_shape`, which it ignores",
          rewrites.shifts_automatic_padding, way_out="Give it `pads`."),
    Quirk(("Loop",), _SEEN, "a loop that stacks its results and may stop early, whose length it would pad",
          rewrites.stacks_unknown_turns, way_out="Give the loop a fixed number of turns."),
    Quirk(("NonMaxSuppression",), (RTX,), "non-maximum suppression", _always,
          way_out=f"Use TensorRT 10 or 11, or {CUT} and suppress on the host."),
    Quirk(("NonZero",), (RTX,), "an output whose size depends on the data", _always, plugin="NonZero",
          way_out=f"Write x[mask] with torch.where or topk, use TensorRT 10 or 11, or {CUT}."),
    Quirk(("Compress", "Unique"), _SEEN, "it as it is", _always,
          way_out=f"Change the model, or {CUT}."),
    Quirk(("RoiAlign",), (RTX,), "it with mode='max'", _always, way_out="Take means, or use TensorRT 10 or 11."),
    Quirk(("ScatterND",), _SEEN, "a scatter with a reduction", _ACCUMULATES,
          way_out="On TensorRT 10 or later, use torch.scatter_add or scatter_reduce, which export as ScatterElements."),
    Quirk(("ScatterElements",), (TRT8, RTX), "a scatter with a reduction", _ACCUMULATES, plugin="ScatterElements",
          way_out="Use TensorRT 10 or 11."),
    Quirk(("TopK",), _SEEN, f"it with k above {LARGEST_K}", _has_large_k,
          way_out=f"Select fewer, or {CUT}."),
    Quirk(("Resize",), _SEEN, "it with antialiasing", _has("antialias", 1),
          way_out="Resize with antialias=False, or before the engine. PyTorch's builds between fixed sizes."),
    Quirk(("AveragePool", "LpPool", "MaxPool"), _SEEN, "a dilated pool",
          lambda node, _: bool(set(node.attributes.get_ints("dilations", ())) - {1}),
          way_out="Pool over strided slices instead."),
    Quirk(("MaxPool",), _SEEN, "a pool that gives its indices",
          lambda node, _: any(value.uses() or value.is_graph_output() for value in node.outputs[1:]),
          way_out="Do without return_indices and MaxUnpool."),
)
# fmt: on


def matches(model: ir.Model, target: str, quirks: tuple[Quirk, ...] = QUIRKS) -> Iterator[tuple[Quirk, ir.Node]]:
    """The nodes that this target would misread or refuse. The caller may rewrite each."""
    wanted = (TRT10, TRT11) if target == ANY else (target,)
    for quirk in quirks:
        if not set(wanted) & set(quirk.targets):
            continue
        for node in edit.walk(model) if quirk.op_types == _OURS else edit.walk(model, *quirk.op_types):
            if (quirk.op_types != _OURS or nodes.operator_of(node)) and quirk.applies(node, Site(model, node)):
                yield quirk, node


def mend(model: ir.Model, target: str) -> None:
    changed = False
    for quirk, node in matches(model, target, tuple(quirk for quirk in QUIRKS if quirk.rewrite)):
        assert quirk.rewrite is not None
        with nodes.at_layer(node):
            quirk.rewrite(node, Site(model, node))
        changed = True
    if model.functions:
        canonicalize.normalise(model)
        fold_constants(model)
        mend(model, target)
    elif changed:
        canonicalize.finish(model)


def hold_unsigned(model: ir.Model) -> None:
    """Ahead of the other rewrites, so that integer programs take these nodes too."""
    changed = False
    for _, node in matches(model, TRT8, (_UNSIGNED,)):
        unsigned.hold_signed(node, Site(model, node))
        changed = True
    if changed:
        canonicalize.finish(model)
        inference.infer(model)


def lacking(model: ir.Model, target: str) -> set[ir.Node]:
    """The nodes that the target cannot build. In TensorRT 8, only 8.6 takes a k that is computed, and none INT64."""
    found = {node for _, node in matches(model, target, tuple(quirk for quirk in QUIRKS if quirk.way_out))}
    sorts = edit.walk(model, "TopK") if target == TRT8 else ()
    return found | {
        node for node in sorts if edit.integers(node, 1, "") is None or edit.inputs_of(node)[0].dtype == INT64
    }


def obstacles(model: ir.Model, target: str, has_plugin: Callable[[str], bool] = lambda _: False) -> list[str]:
    """What the target cannot build, once for each finding, with a way out."""
    name = {TRT8: "TensorRT 8", RTX: "TensorRT-RTX"}.get(target, "TensorRT")
    found: dict[Quirk, list[ir.Node]] = {}
    for quirk, node in matches(model, target, tuple(quirk for quirk in QUIRKS if quirk.way_out)):
        if not (quirk.plugin and has_plugin(quirk.plugin)):
            found.setdefault(quirk, []).append(node)
    return [
        f"layer '{node.name}' ({node.op_type}){f' and {len(others)} like it' * bool(others)}: "
        f"{name} cannot build {quirk.finding}. {quirk.way_out}"
        + (f"\nIt has no fixed capacity because of {node.meta[OBSTACLE]}" if OBSTACLE in node.meta else "")
        for quirk, (node, *others) in found.items()
    ]


def report_obstacles(model: ir.Model, target: str) -> None:
    """TensorRT 8's parser would ignore some of them. For an unknown TensorRT they are warnings."""
    if (found := obstacles(model, target)) and target == TRT8:
        raise Error("\n\n".join(found))
    for obstacle in found:
        warnings.warn(obstacle, stacklevel=1)
