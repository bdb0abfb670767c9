"""Makes INT8 layers of the sparse convolutions that have Q/DQ pairs, and folds each pair into the layer before it."""

import warnings

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.int8 import pairs
from trtconv.graph.rows.following import counts_of
from trtconv.operators.int8 import MOST_PRODUCTS, QUANTIZE_ROWS, SPARSE_CONV_INT8, packed_words
from trtconv.operators.sparse import SPARSE_CONV


def adopt_sparse_layers(model: ir.Model) -> None:
    layers = [node for node, _ in nodes.our_nodes(model, SPARSE_CONV) if pairs.dequantizers(node)]
    if not layers:
        return
    rows = _PackedRows(model)
    for node in layers:
        if not _adopt(node, rows):
            warnings.warn(
                f"layer '{node.name}' runs in floats. For INT8 its features need a pair with one scale, and its "
                "weight a pair with one for the whole or for each output channel.",
                stacklevel=1,
            )
            if weight := pairs.stored_weight(nodes.get_input(node, "weight")):
                nodes.set_input(node, "weight", edit.Emitter(node).constant(weight.floats()))
    canonicalize.finish(model)
    for node, _ in nodes.our_nodes(model, SPARSE_CONV_INT8):
        floats = node.outputs[0]
        if not floats.uses() and not floats.is_graph_output():
            nodes.set_attributes(node, float_output=0)
            floats.shape = ir.Shape([1, 1])


class _PackedRows:
    def __init__(self, model: ir.Model) -> None:
        self.counts = counts_of(model)
        self._made: dict[tuple[ir.Value, float, ir.Graph | None], ir.Value] = {}

    def of(self, floats: ir.Value, step: float, reader: ir.Node) -> ir.Value:
        key, source = (floats, step, reader.graph), floats.producer()
        if key not in self._made:
            if not source or nodes.operator_of(source) is not SPARSE_CONV_INT8 or _has_step(source):
                count = self.counts[floats].count if floats in self.counts else None
                source = nodes.emit_node(edit.Emitter(reader), QUANTIZE_ROWS, features=floats, count=count, step=step)
            else:
                nodes.set_attributes(source, output_step=step)
            self._made[key] = packed = source.outputs[-1]
            assert floats.shape is not None
            packed.type = ir.TensorType(ir.DataType.INT32)
            packed.shape = ir.Shape([floats.shape[0], packed_words(floats.shape[1])])  # type: ignore[arg-type]
        return self._made[key]


def _has_step(layer: ir.Node) -> bool:
    return bool(nodes.own_attributes(layer)["output_step"])


def _quantised_rows(value: ir.Value | None) -> tuple[ir.Value, float] | None:
    found = pairs.single_step(value)
    return found if found and isinstance((edit.shape_of(found[0]) or (None,))[-1], int) else None


def _adopt(node: ir.Node, rows: _PackedRows) -> bool:
    ports = {port.name: nodes.get_input(node, port.name) for port in SPARSE_CONV.inputs}
    features, weight = _quantised_rows(ports.pop("features")), pairs.stored_weight(ports.pop("weight"))
    if ports.pop("joined") is not None:
        return False
    if features is None or weight is None or (weight.steps != weight.steps[:, :1, :1]).any():
        return False
    integers = np.pad(weight.integers, [(0, 0), (0, 0), (0, 4 * packed_words(size := weight.steps.shape[2]) - size)])
    if integers[0].size > MOST_PRODUCTS or (integers != integers.astype(np.int8)).any():
        return False
    emit, steps = edit.Emitter(node), weight.steps[:, 0, 0].astype(np.float64) * features[1]
    if (scale := 1 if ports["scale"] is None else edit.constant(ports["scale"])) is not None:
        ports["scale"] = emit.constant(steps * scale, ir.DataType.FLOAT)
    else:
        ports["scale"] = emit("Mul", emit("Cast", ports["scale"], to=int(ir.DataType.FLOAT)), steps.astype(np.float32))
    skip = {}
    if residual := _quantised_rows(ports["residual"]):
        skip = {"residual": None, "packed_residual": rows.of(*residual, node), "residual_step": residual[1]}
    output = node.outputs[0]
    layer = nodes.replace_node(
        node,
        SPARSE_CONV_INT8,
        packed_features=rows.of(*features, node),
        packed_weight=emit.constant(np.ascontiguousarray(integers, np.int8).view(np.int32)),
        **(ports | skip),
        **nodes.own_attributes(node),
    )
    layer.outputs[1].type, layer.outputs[1].shape = ir.TensorType(ir.DataType.INT32), ir.Shape([1, 1])
    if output in rows.counts:
        rows.counts[layer.outputs[0]] = rows.counts[output]
    return True
