"""Turns a portable model into the copy that one precision's engine is built from."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.int8 import arranging, pairs, sparse
from trtconv.graph.kinds import NEEDS_FP32
from trtconv.graph.precision import rules
from trtconv.operators.packing import Ints, NumpyOps, Packing
from trtconv.operators.spec import UNTIMED, Role
from trtconv.precisions import INT8, float_precision


def choose_int8_layers(
    model: ir.Model, precision: str | None, keep_fp32: Collection[str], keep_float: Collection[str]
) -> None:
    """Checks the pairs of a file that is to be built in INT8, and removes those of the layers that stay in floats."""
    if precision == INT8:
        arranging.require_pairs(model)
        pairs.remove_before(rules.named_nodes(model, keep_fp32) | rules.named_nodes(model, keep_float))
    elif keep_float:
        raise Error("layers can be kept in floats only together with the precision int8.")


def choose_arithmetic(model: ir.Model, name: str, keep_fp32: Collection[str], tensorrt8: bool) -> set[ir.Node]:
    """Makes the INT8 layers, and gives the nodes that stay in FP32."""
    if name == INT8:
        named = {node.name or "" for node in rules.named_nodes(model, keep_fp32)}
        arranging.arrange(model)
        sparse.adopt_sparse_layers(model)
        keep_fp32 = named.intersection(node.name for node in edit.walk(model))
    in_fp32 = rules.nodes_in_fp32(model, name, keep_fp32)
    if name == INT8 and tensorrt8 and pairs.is_quantised(model):
        # Its pairs are only of FP32, and it finds by itself what can run in FP16.
        for node in in_fp32:
            if not edit.is_op(node, pairs.Q, pairs.DQ) and not pairs.dequantizers(node):
                node.metadata_props[NEEDS_FP32] = "1"
        in_fp32.update(node for node in edit.walk(model) if not nodes.operator_of(node))
    return in_fp32


def make_plugins(model: ir.Model, name: str, in_fp32: Collection[ir.Node]) -> None:
    """Packs the weights, and tells each of our nodes its arithmetic and its input types."""
    packed: dict[tuple[ir.Value, Packing, ir.Graph | None], ir.Value] = {}
    for node, operator in nodes.our_nodes(model):
        resolved = nodes.resolve(node)
        for index, (port, weight) in enumerate(zip(operator.inputs, node.inputs, strict=False)):
            if port.role == Role.WEIGHTS and weight is not None and resolved.packing:
                key = (weight, resolved.packing, node.graph)
                if key not in packed:
                    packed[key] = _pack(edit.Emitter(node), weight, resolved.packing)
                node.replace_input_with(index, packed[key])
        arithmetic = "fp32" if node in in_fp32 and name != "tf32" else float_precision(name)
        present = edit.inputs_of(node)
        types = {port: int(x.dtype or 0) for port, x in zip(operator.present(node.inputs), present, strict=True)}
        edit.set_attributes(node, **operator.plugin_attributes(resolved, arithmetic, types), tactic=UNTIMED)
        node.resize_inputs(len(present))  # A plugin has no optional inputs. `input_types` tells it which ones it has.
        for index, value in enumerate(present):
            node.replace_input_with(index, value)
    model.metadata_props[nodes.PRECISION_KEY] = name
    canonicalize.finish(model)


def _pack(emit: edit.Emitter, weight: ir.Value, packing: Packing) -> ir.Value:
    array = edit.constant(weight)
    return packing.apply(weight, _GraphOps(emit)) if array is None else emit.constant(packing.apply(array, NumpyOps()))


class _GraphOps:
    def __init__(self, emit: edit.Emitter) -> None:
        self._emit = emit

    def reshape(self, values: ir.Value, shape: Ints) -> ir.Value:
        return self._emit("Reshape", values, shape)

    def transpose(self, values: ir.Value, order: Ints) -> ir.Value:
        return self._emit("Transpose", values, perm=order)

    def take(self, values: ir.Value, indices: Ints, axis: int) -> ir.Value:
        return self._emit("Gather", values, indices, axis=axis)

    def append_zeros(self, values: ir.Value, shape: Ints, axis: int) -> ir.Value:
        return self._emit("Concat", values, self._emit.constant(np.zeros(shape), values.dtype), axis=axis)
