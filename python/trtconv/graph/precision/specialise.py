"""Turns a portable model into the copy that one precision's engine is built from."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing import offset_convs, padding
from trtconv.graph.precision import rules
from trtconv.graph.precision.retype import retype
from trtconv.operators.spec import NODE_VERSION, Operator, Packing, Role


def specialise(model: ir.Model, name: str, keep_fp32: Collection[str] = ()) -> None:
    """Sets the types, packs the weights, and tells each of our nodes its arithmetic and its input types."""
    in_fp32 = rules.nodes_in_fp32(model, name, keep_fp32)
    offset_convs.adopt_offset_convolutions(model, in_fp32)
    padding.adopt_padded_sums(model, in_fp32)
    retype(model, rules.STORAGE[name], in_fp32)
    packed: dict[tuple[ir.Value, Packing, ir.Graph | None], ir.Value] = {}
    for node, operator in nodes.our_nodes(model):
        resolved = nodes.resolve(node)
        for index, (port, weight) in enumerate(zip(operator.inputs, node.inputs, strict=False)):
            if port.role == Role.WEIGHTS and weight is not None and resolved.packing:
                key = (weight, resolved.packing, node.graph)
                if key not in packed:
                    packed[key] = _pack(edit.Emitter(node), weight, resolved.packing)
                node.replace_input_with(index, packed[key])
        arithmetic = "fp32" if node in in_fp32 and name != "tf32" else name
        edit.set_attributes(node, **resolved.attributes | resolved.derived, version=NODE_VERSION, arithmetic=arithmetic)
        _drop_absent_inputs(node, operator)
    model.metadata_props[nodes.PRECISION_KEY] = name
    canonicalize.finish(model)


def _pack(emit: edit.Emitter, weight: ir.Value, packing: Packing) -> ir.Value:
    assert weight.dtype is not None
    zeros = np.zeros((*packing.shape[:-1], packing.padding), weight.dtype.numpy())
    array = edit.constant(weight)
    if array is not None:
        array = array.reshape(packing.view).transpose(packing.order)
        if packing.picks is not None:
            array = np.concatenate([array, np.zeros_like(array[:, :1])], 1).take(packing.picks, 1)
        return emit.constant(np.concatenate([array.reshape(packing.shape), zeros], -1))
    value = emit("Transpose", emit("Reshape", weight, packing.view), perm=packing.order)
    if packing.picks is not None:
        entry = [1 if position == 1 else packing.view[axis] for position, axis in enumerate(packing.order)]
        value = emit("Gather", emit("Concat", value, np.zeros(entry, zeros.dtype), axis=1), packing.picks, axis=1)
    value = emit("Reshape", value, packing.shape)
    return emit("Concat", value, zeros, axis=-1) if packing.padding else value


def _drop_absent_inputs(node: ir.Node, operator: Operator) -> None:
    """A plugin has no optional inputs. `input_types` tells it which ones it has."""
    types = [int(value.dtype or 0) if value is not None else 0 for value in node.inputs]
    edit.set_attributes(node, input_types=types + [0] * (len(operator.inputs) - len(types)))
    present = edit.inputs_of(node)
    node.resize_inputs(len(present))
    for index, value in enumerate(present):
        node.replace_input_with(index, value)
