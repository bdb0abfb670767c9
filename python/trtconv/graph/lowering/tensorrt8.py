"""Lowers a graph to opset 17, the newest that TensorRT 8 reads. Each node keeps its meaning, or is refused."""

import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing import layer_norms
from trtconv.graph.kinds import REDUCTIONS
from trtconv.graph.lowering.norms import expand_norm
from trtconv.graph.lowering.site import Site, input_shape
from trtconv.graph.standard.to_standard import gelu

NEWEST_OPSET = 17


def lower_for_tensorrt8(model: ir.Model, with_plugins: bool = False) -> None:
    """With plugins, it leaves the layer norms that become one."""
    left = set(layer_norms.suitable(model) if with_plugins else ())
    opset = model.opset_imports.get(edit.STANDARD, NEWEST_OPSET)
    model.opset_imports[edit.STANDARD] = min(opset, NEWEST_OPSET)
    for node in filter(canonicalize.is_standard, edit.walk(model)):
        with nodes.at_layer(node):
            if node.op_type in _RULES and node not in left:
                _RULES[node.op_type](node, Site(model, node))
            if node.graph is not None and opset > NEWEST_OPSET:
                _keep_meaning(node, opset)
    model.ir_version = min(model.ir_version, 8)
    canonicalize.finish(model)


def _keep_meaning(node: ir.Node, opset: int) -> None:
    """Holds the node against both opsets' definitions of it, so that nothing newer is passed on to be ignored."""
    if not onnx.defs.has(node.op_type, NEWEST_OPSET):
        raise _refuse("this operator")
    if not onnx.defs.has(node.op_type, opset):
        return
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (NEWEST_OPSET, opset))
    if node.op_type not in _RULES and old.attributes.keys() - new.attributes.keys():
        raise _refuse(f"it as opset {new.since_version} defines it")
    if any(value is not None for value in node.inputs[old.max_input :]):
        raise _refuse(f"it with the input '{new.inputs[old.max_input].name}'")
    for name, value in edit.attributes_of(node).items():
        if value in _NEWER_VALUES.get((node.op_type, name), ()):
            raise _refuse(f"it with {name}={value}")
        if name in new.attributes and name not in old.attributes:
            if not changes_nothing(node, name, new.attributes[name].default_value):
                raise _refuse(f"it with {name}={value}")
            del node.attributes[name]


def changes_nothing(node: ir.Node, name: str, default: onnx.AttributeProto) -> bool:
    value = node.attributes[name].value
    if name == "dilations":
        return set(value) <= {1}
    if name in ("saturate", "round_mode"):  # They are for 8-bit floats, which the parser refuses.
        return True
    if name == "output_dtype" and value == node.outputs[0].dtype:
        return value == getattr(edit.input_at(node, 2 if node.op_type == "QuantizeLinear" else 1), "dtype", None)
    return bool(default.type) and value == ir.serde.deserialize_attribute(default).value


def _refuse(what: str) -> Error:
    return Error(f"TensorRT 8 cannot build {what}. Use TensorRT 10 or later.")


def _reduce(node: ir.Node, _: Site) -> None:
    axes = edit.integers(node, 1, "axes")
    if axes is None:
        raise _refuse("a reduction over axes that are computed")
    node.attributes.pop("noop_with_empty_axes", None)  # quirks.py has rewritten those on which it has an effect.
    node.resize_inputs(1)
    if axes:
        edit.set_attributes(node, axes=axes)


def _split(node: ir.Node, emit: Site) -> None:
    """All parts but the last have the rounded-up size."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    count, axis = len(node.outputs), node.attributes.get_int("axis", 0)
    size, all_but_last = input_shape(node)[axis], np.arange(count) < count - 1
    if isinstance(size, int):
        part = -(-size // count)
        sizes = emit.constant(np.where(all_but_last, part, size - part * (count - 1)))
    else:
        total = emit("Gather", emit("Shape", node.inputs[0]), [axis % len(input_shape(node))])
        parts = emit("Mul", emit("Div", emit("Add", total, count - 1), count), np.where(all_but_last, 1, 1 - count))
        sizes = emit("Add", parts, emit("Mul", total, np.where(all_but_last, 0, 1)))
    node.resize_inputs(2)
    node.replace_input_with(1, sizes)


def _shape(node: ir.Node, emit: Site) -> None:
    """The parser ignores `start` and `end` without a word."""
    if node.attributes:
        rank = len(input_shape(node))
        axes = range(rank)[node.attributes.get_int("start", 0) : node.attributes.get_int("end", rank)]
        emit.replace(emit("Gather", emit("Shape", node.inputs[0]), np.array(axes, np.int64)))


def _on_rows(rule: Callable[[ir.Node, Site], None], node: ir.Node, emit: Site) -> None:
    """Applies a rule to the node's input as a matrix, whose rows are its last axis.

    TensorRT 8 compiles an element-wise chain for each format that its tensors could have, which takes seconds each
    time. A matrix has only the linear format.
    """
    x, shape = edit.inputs_of(node)[0], edit.shape_of(node.inputs[0]) or ()
    if len(shape) < 3 or not isinstance(shape[-1], int) or 0 in shape:
        return rule(node, emit)
    rows = emit("Reshape", x, [-1, shape[-1]])
    twin = emit.node(node.op_type, [rows, *node.inputs[1:]], dict(node.attributes))
    twin.name, twin.outputs[0].dtype = node.name, node.outputs[0].dtype or x.dtype or ir.DataType.FLOAT
    rows.shape = twin.outputs[0].shape = ir.Shape([None, shape[-1]])
    emit.replace(emit("Reshape", twin.outputs[0], emit("Shape", x)))
    return rule(twin, Site(emit.model, twin))


def _layer_norm(node: ir.Node, emit: Site) -> None:
    is_of_rows = node.attributes.get_int("axis", -1) in (-1, len(input_shape(node)) - 1)
    if not is_of_rows or len(node.outputs) > 1 or any(edit.rank_of(value) != 1 for value in edit.inputs_of(node)[1:]):
        return expand_norm(node, emit)
    node.attributes.pop("axis", None)
    emit.keep_fp32()
    return _on_rows(expand_norm, node, emit)


def _gelu(node: ir.Node, emit: Site) -> None:
    """After a convolution it keeps its axes, since a matrix would force that layer's output to be linear."""
    source = edit.producer(node.inputs[0], "Add")
    is_linear = any(edit.producer(value, "MatMul", "Reshape") for value in (source or node).inputs)
    return _on_rows(_expand_gelu, node, emit) if is_linear else _expand_gelu(node, emit)


def _expand_gelu(node: ir.Node, emit: Site) -> None:
    x = node.inputs[0]
    if node.attributes.get_string("approximate", "none") == "tanh":
        inner = emit("Mul", x, emit("Add", emit("Mul", emit("Mul", x, x), 0.044715), 1.0))
        curve = emit("Tanh", emit("Mul", inner, math.sqrt(2 / math.pi)))
        emit.replace(emit("Mul", emit("Mul", x, 0.5), emit("Add", curve, 1.0)))
    else:
        emit.replace(gelu(emit, x))


def _mish(node: ir.Node, emit: Site) -> None:
    emit.replace(emit("Mul", node.inputs[0], emit("Tanh", emit("Softplus", node.inputs[0]))))


def _pad(node: ir.Node, emit: Site) -> None:
    if edit.input_at(node, 3) is None:
        return
    if (full := edit.paddings(node, len(input_shape(node)))) is None:
        raise _refuse("padding on chosen axes by computed amounts")
    node.replace_input_with(1, emit.constant(full.reshape(-1)))
    node.resize_inputs(3)


# Values that later opsets added to an attribute that opset 17 has.
_NEWER_VALUES = {
    ("Pad", "mode"): ("wrap",),
    ("Resize", "coordinate_transformation_mode"): ("half_pixel_symmetric",),
}
_RULES: dict[str, Callable[[ir.Node, Site], None]] = {
    **{op_type: _reduce for op_type in REDUCTIONS if op_type != "ReduceSum"},
    **{f"{kind}Normalization": expand_norm for kind in ("Group", "Instance")},
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "Mish": _mish,
    "Pad": _pad,
    "Shape": _shape,
    "Split": _split,
}
