"""Rewrites what TensorRT 8's parser would refuse or misread. It knows opsets up to 17, and not all of their nodes."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.lowering.norms import expand_norm
from trtconv.graph.lowering.to_standard import gelu
from trtconv.operators.shapes import Shape

NEWEST_OPSET = 17


def lower_for_tensorrt8(model: ir.Model) -> None:
    for node in edit.walk(model, *_RULES):
        with nodes.at_layer(node):
            _RULES[node.op_type](node, edit.Emitter(node))
    model.opset_imports[edit.STANDARD] = min(model.opset_imports.get(edit.STANDARD, NEWEST_OPSET), NEWEST_OPSET)
    model.ir_version = min(model.ir_version, 8)
    canonicalize.finish(model)


def _refuse(what: str) -> Error:
    return Error(f"TensorRT 8 cannot build {what}. Use TensorRT 10 or later.")


def _input_shape(node: ir.Node) -> Shape:
    shape = edit.shape_of(node.inputs[0])
    if shape is None:
        raise _refuse("it without knowing its input's rank")
    return shape


def _drop_default(node: ir.Node, name: str, *defaults: object) -> None:
    attribute = node.attributes.pop(name, None)
    if attribute is not None and attribute.value not in defaults:
        raise _refuse(f"it with {name}={attribute.value}")


def _reduce(node: ir.Node, emit: edit.Emitter) -> None:
    axes = edit.integers(node, 1, "axes")
    if axes is None:
        raise _refuse("a reduction over axes that are computed")
    skip = node.attributes.pop("noop_with_empty_axes", None)
    if not axes and skip is not None and skip.value:
        edit.substitute(node.outputs[0], emit("Identity", node.inputs[0]))
        return
    node.resize_inputs(1)
    if axes:
        edit.set_attributes(node, axes=axes)


def _split(node: ir.Node, emit: edit.Emitter) -> None:
    """All parts but the last have the rounded-up size."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    count, axis = len(node.outputs), node.attributes.get_int("axis", 0)
    size, all_but_last = _input_shape(node)[axis], np.arange(count) < count - 1
    if isinstance(size, int):
        part = -(-size // count)
        sizes = emit.constant(np.where(all_but_last, part, size - part * (count - 1)))
    else:
        total = emit("Gather", emit("Shape", node.inputs[0]), [axis % len(_input_shape(node))])
        parts = emit("Mul", emit("Div", emit("Add", total, count - 1), count), np.where(all_but_last, 1, 1 - count))
        sizes = emit("Add", parts, emit("Mul", total, np.where(all_but_last, 0, 1)))
    node.resize_inputs(2)
    node.replace_input_with(1, sizes)


def _shape(node: ir.Node, emit: edit.Emitter) -> None:
    """The parser ignores `start` and `end` without a word."""
    if node.attributes:
        rank = len(_input_shape(node))
        axes = range(rank)[node.attributes.get_int("start", 0) : node.attributes.get_int("end", rank)]
        edit.substitute(node.outputs[0], emit("Gather", emit("Shape", node.inputs[0]), np.array(axes, np.int64)))


def _gelu(node: ir.Node, emit: edit.Emitter) -> None:
    x = node.inputs[0]
    if node.attributes.get_string("approximate", "none") == "tanh":
        inner = emit("Mul", x, emit("Add", emit("Mul", emit("Mul", x, x), 0.044715), 1.0))
        curve = emit("Tanh", emit("Mul", inner, math.sqrt(2 / math.pi)))
        edit.substitute(node.outputs[0], emit("Mul", emit("Mul", x, 0.5), emit("Add", curve, 1.0)))
    else:
        edit.substitute(node.outputs[0], gelu(emit, x))


def _mish(node: ir.Node, emit: edit.Emitter) -> None:
    edit.substitute(node.outputs[0], emit("Mul", node.inputs[0], emit("Tanh", emit("Softplus", node.inputs[0]))))


def _grid_sample(node: ir.Node, _: edit.Emitter) -> None:
    """The parser takes a mode that it does not know for "nearest"."""
    mode = node.attributes.get_string("mode", "linear")
    edit.set_attributes(node, mode={"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode))


def _resize(node: ir.Node, emit: edit.Emitter) -> None:
    _drop_default(node, "antialias", 0)
    _drop_default(node, "keep_aspect_ratio_policy", "stretch")
    axes = node.attributes.pop("axes", None)
    if axes is None:
        return
    rank, sized = len(_input_shape(node)), edit.input_at(node, 3) is not None
    order = list(range(rank))
    for position, axis in enumerate(axes.as_ints()):
        order[axis] = rank + position
    index = 3 if sized else 2
    unchanged = emit("Shape", node.inputs[0]) if sized else np.ones(rank, np.float32)
    given = edit.constant(node.inputs[index])
    if not sized and given is not None:
        node.replace_input_with(index, emit.constant(np.concatenate([np.ones(rank, np.float32), given])[order]))
    else:
        node.replace_input_with(index, emit("Gather", emit("Concat", unchanged, node.inputs[index], axis=0), order))


def _pad(node: ir.Node, emit: edit.Emitter) -> None:
    if edit.input_at(node, 3) is None:
        return
    axes, pads = edit.integers(node, 3, "axes"), edit.integers(node, 1, "pads")
    if axes is None or pads is None:
        raise _refuse("padding on chosen axes by computed amounts")
    full = np.zeros((2, len(_input_shape(node))), np.int64)
    full[:, axes] = np.reshape(pads, (2, -1))
    node.replace_input_with(1, emit.constant(full.reshape(-1)))
    node.resize_inputs(3)


def _conv(node: ir.Node, _: edit.Emitter) -> None:
    """The parser needs the optional `kernel_shape` where the weight is not a constant, as in a quantised layer."""
    weight = edit.shape_of(node.inputs[1])
    if "kernel_shape" not in node.attributes and weight and all(isinstance(size, int) for size in weight[2:]):
        edit.set_attributes(node, kernel_shape=weight[2:])


def _average_pool(node: ir.Node, _: edit.Emitter) -> None:
    dilations = node.attributes.pop("dilations", None)
    if dilations is not None and set(dilations.as_ints()) - {1}:
        raise _refuse("a dilated average pool")


def _cast_like(node: ir.Node, emit: edit.Emitter) -> None:
    edit.substitute(node.outputs[0], emit("Cast", node.inputs[0], to=int(edit.inputs_of(node)[1].dtype or 1)))


def _scatter(node: ir.Node, _: edit.Emitter) -> None:
    """The parser would overwrite whatever the reduction."""
    _drop_default(node, "reduction", "none")


def _drop_float8_options(node: ir.Node, _: edit.Emitter) -> None:
    node.attributes.pop("saturate", None)


def _quantisation(node: ir.Node, emit: edit.Emitter) -> None:
    _drop_float8_options(node, emit)
    _drop_default(node, "block_size", 0)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_RULES: dict[str, Callable[[ir.Node, edit.Emitter], None]] = {
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS},
    **{f"{kind}Normalization": expand_norm for kind in ("Group", "Instance", "Layer", "RMS")},
    "AveragePool": _average_pool,
    "Cast": _drop_float8_options,
    "Conv": _conv,
    "ConvTranspose": _conv,
    "CastLike": _cast_like,
    "DequantizeLinear": _quantisation,
    "Gelu": _gelu,
    "GridSample": _grid_sample,
    "Mish": _mish,
    "Pad": _pad,
    "QuantizeLinear": _quantisation,
    "Resize": _resize,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Shape": _shape,
    "Split": _split,
}
