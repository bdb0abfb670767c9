"""ONNX's type and shape inference, taught our nodes."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.passes.common import ShapeInferencePass

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.operators import OPERATORS
from trtconv.operators.shapes import Dynamic, Shape
from trtconv.operators.spec import DOMAIN, Operator, Role, item_type
from trtconv.precisions import PRECISIONS

_TYPES = {onnx.TensorProto.DOUBLE, onnx.TensorProto.INT32, *(precision.onnx_type for precision in PRECISIONS.values())}
_ANY_TYPE = [f"tensor({ir.DataType(number).name.lower()})" for number in sorted(_TYPES)]
_KINDS = {
    tuple: OpSchema.AttrType.INTS,
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
}

_ADDED_WITH_A_PRECISION = {
    "arithmetic": "",
    "input_types": (),
    "input_channels": 0,
    "output_channels": 0,
    "depthwise": 0,
    "kernel_shape": (),
}


def _kind(default: Any) -> OpSchema.AttrType:
    return (
        OpSchema.AttrType.FLOATS
        if isinstance(default, tuple) and item_type(default) is float
        else _KINDS[type(default)]
    )


def infer(model: ir.Model, check: bool = True) -> None:
    """Fills in what can be known of each value, and checks our nodes."""
    register_schemas()
    if any(nodes.our_nodes(model)):
        model.opset_imports[DOMAIN] = 1
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    for node, _ in nodes.our_nodes(model) if check else ():
        nodes.resolve(node)


def at_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> ir.Model:
    """A copy with these input shapes. Faults that dynamic axes hide come out here."""
    copy = model.clone()
    for node in edit.walk(copy):
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    for value in copy.graph.inputs:
        if value.name and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
    infer(copy)
    return copy


_registering = threading.Lock()


def register_schemas() -> None:
    with _registering:  # A cache alone would let two threads start.
        _register_once()


@functools.cache
def _register_once() -> None:
    optional = OpSchema.FormalParameterOption.Optional
    for operator in OPERATORS:
        ports = (*operator.inputs, *operator.outputs)
        formal = [
            OpSchema.FormalParameter(port.name, f"T{index}", param_option=optional) for index, port in enumerate(ports)
        ]
        examples = {**_ADDED_WITH_A_PRECISION, **operator.defaults, "version": 0}
        schema = OpSchema(
            operator.node_type,
            DOMAIN,
            1,
            inputs=formal[: len(operator.inputs)],
            outputs=formal[len(operator.inputs) :],
            type_constraints=[(f"T{index}", _ANY_TYPE, "") for index in range(len(ports))],
            attributes=[OpSchema.Attribute(name, _kind(value), required=False) for name, value in examples.items()],
        )
        schema.set_type_and_shape_inference_function(functools.partial(_infer_node, operator))
        onnx.defs.register_schema(schema)


def _shape(proto: onnx.TypeProto | None) -> Shape | None:
    if proto is None or not proto.tensor_type.HasField("shape"):
        return None
    dims = proto.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") else Dynamic(dim.dim_param or None) for dim in dims)


def _infer_node(operator: Operator, context: Any) -> None:
    if context.get_attribute("arithmetic") is not None:  # Its weights are packed, and its shapes are in the file.
        return
    types = [context.get_input_type(index) for index in range(context.get_num_inputs())]
    found = {name: context.get_attribute(name) for name in operator.defaults}
    attributes = {name: ir.serde.deserialize_attribute(proto).value for name, proto in found.items() if proto}
    # An input that is left out and one of unknown type look alike here. `infer` checks each node again.
    present = [proto is not None or not port.optional for proto, port in zip(types, operator.inputs, strict=False)]
    shapes = nodes.input_shapes(operator, [_shape(proto) for proto in types], present)
    try:
        outputs = operator.resolve(shapes, attributes).output_shapes if shapes else None
    except Error:
        outputs = None
    features = [
        proto for proto, port in zip(types, operator.inputs, strict=False) if proto and port.role == Role.FEATURES
    ]
    for index, port in enumerate(operator.outputs[: context.get_num_outputs()]):
        dtype = onnx.TensorProto.INT32 if port.role == Role.INDICES else onnx.TensorProto.FLOAT
        if port.role == Role.FEATURES and features:
            dtype = features[0].tensor_type.elem_type
        dims = [size if isinstance(size, int) else size.name for size in outputs[index]] if outputs else None
        context.set_output_type(index, onnx.helper.make_tensor_type_proto(dtype, dims))
