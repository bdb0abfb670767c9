"""Makes the nodes between sparse layers cost by their rows' count, where TensorRT's would work on the whole capacity.

What the padding rows of our nodes' outputs hold is not defined. So neither is what a row-wise node makes of them, and
no reader can miss that work.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing import epilogue
from trtconv.graph.kinds import FLOATS
from trtconv.graph.rows.rowwise import row_inputs
from trtconv.operators.activations import NONE
from trtconv.operators.convolution import ACTIVATION
from trtconv.operators.int8 import QUANTIZE_ROWS, SPARSE_CONV_INT8
from trtconv.operators.serialised import PATCH_ATTENTION
from trtconv.operators.sparse import ACTIVATE_ROWS, SCATTER_ROWS, SPARSE_CONV, SPARSE_POOL, can_join

_FUNCTIONS = {"Elu": "elu", "Sigmoid": "sigmoid", "Tanh": "tanh", "HardSwish": "hardswish"}
_SOURCES = (SPARSE_CONV, SPARSE_CONV_INT8, SPARSE_POOL, ACTIVATE_ROWS, PATCH_ATTENTION)


def _width(value: ir.Value) -> int:
    """Zero unless it is a matrix of floats with a fixed width."""
    shape = edit.shape_of(value) or ()
    return shape[1] if len(shape) == 2 and isinstance(shape[1], int) and value.dtype in FLOATS else 0


def _count_of(value: ir.Value, known: dict[ir.Value, ir.Value]) -> ir.Value | None:
    if (source := value.producer()) and nodes.operator_of(source) is SCATTER_ROWS:
        return nodes.get_input(source, "base_count")
    return nodes.get_input(source, "count") if source and nodes.operator_of(source) in _SOURCES else known.get(value)


def _counted_nodes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value]]:
    """The standard row-wise nodes after sparse layers, with their counts. The caller may replace nodes."""
    known: dict[ir.Value, ir.Value] = {}
    for node in edit.walk(model) if any(nodes.our_nodes(model, *_SOURCES)) else ():
        rows = [] if nodes.operator_of(node) else row_inputs(node)
        if count := next(filter(None, (_count_of(value, known) for value in rows)), None):
            known[node.outputs[0]] = count
            if all(map(_width, (*rows, node.outputs[0]))):
                yield node, count


def adopt_row_norms(model: ir.Model) -> None:
    """These come before the other nodes, since some TensorRTs get them written out."""
    for node, count in _counted_nodes(model):
        x, *affine = edit.inputs_of(node)
        if edit.is_op(node, "Gelu") and node.attributes.get_string("approximate", "none") == "none":
            nodes.replace_node(node, ACTIVATE_ROWS, features=x, count=count, activation="gelu")
        elif edit.is_op(node, "LayerNormalization") and all(edit.shape_of(each) == (_width(x),) for each in affine):
            ports = dict(zip(("scale", "bias"), affine, strict=False))
            epsilon = node.attributes.get_float("epsilon", 1e-5)
            nodes.replace_node(
                node, ACTIVATE_ROWS, features=x, count=count, function="layer_norm", parameter=epsilon, **ports
            )


def adopt_row_layers(model: ir.Model, in_fp32: set[ir.Node]) -> None:
    """Each new node has the type of those that it stands for."""
    if not any(nodes.our_nodes(model, *_SOURCES)):
        return
    for node, _ in nodes.our_nodes(model, ACTIVATE_ROWS):
        _fold_followers(node, in_fp32)
    for node, count in _counted_nodes(model):
        is_fp32 = node in in_fp32
        if layer := _linear_layer(node, count) or _function(node, count) or _join(node, count, in_fp32):
            in_fp32.update([layer] * is_fp32)
            _fold_followers(layer, in_fp32)
        else:
            _adopt_epilogue(node, count, in_fp32)
    for node, _ in nodes.our_nodes(model, SPARSE_CONV, ACTIVATE_ROWS, QUANTIZE_ROWS):
        _read_join(node)
        _hand_on_activation(node, in_fp32)
    canonicalize.finish(model)


def _fold_followers(layer: ir.Node, in_fp32: set[ir.Node]) -> bool:
    def has_its_type(follower: ir.Node) -> bool:
        return (follower in in_fp32) == (layer in in_fp32)

    return epilogue.fold_followers(layer, has_its_type)


def _linear_layer(node: ir.Node, count: ir.Value) -> ir.Node | None:
    if not edit.is_op(node, "MatMul", "Gemm") or edit.producer(node.inputs[0], "DequantizeLinear"):
        return None
    matrix, added = edit.constant(node.inputs[1]), edit.input_at(node, 2)
    bias = None if added is None else edit.constant(added)
    if matrix is None or (added is not None and bias is None):
        return None
    emit, columns = edit.Emitter(node), _width(node.outputs[0])
    ports: dict[str, Any] = {"weight": (matrix if node.attributes.get_int("transB", 0) else matrix.T)[:, None]}
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        ports["scale"] = np.full(columns, alpha, np.float32)
    if bias is not None:
        ports["bias"] = np.broadcast_to(
            bias.ravel().astype(np.float32) * node.attributes.get_float("beta", 1.0), columns
        )
    constants = {name: emit.constant(array) for name, array in ports.items()}
    return nodes.replace_node(node, SPARSE_CONV, features=node.inputs[0], count=count, **constants)


def _is_gate(node: ir.Node) -> bool:
    """The Sigmoid of a SiLU."""
    product = edit.sole_consumer(node.outputs[0]) if edit.is_op(node, "Sigmoid") else None
    return product is not None and edit.is_op(product, "Mul") and node.inputs[0] in product.inputs


def _function(node: ir.Node, count: ir.Value) -> ir.Node | None:
    if node.op_type not in _FUNCTIONS or _is_gate(node):
        return None
    function = {"function": _FUNCTIONS[node.op_type], "parameter": node.attributes.get_float("alpha", 1.0)}
    return nodes.replace_node(node, ACTIVATE_ROWS, features=node.inputs[0], count=count, **function)


def _join(node: ir.Node, count: ir.Value, in_fp32: set[ir.Node]) -> ir.Node | None:
    """As copies, of which `_read_join` removes those that it can."""
    if not edit.is_op(node, "Concat") or len(node.inputs) < 2:
        return None
    first, *middle, last = edit.inputs_of(node)
    for part in middle:
        copy = nodes.emit_node(edit.Emitter(node), ACTIVATE_ROWS, features=first, joined=part, count=count)
        in_fp32.update([copy] * (node in in_fp32))
        first = copy.outputs[0]
        first.type = part.type
        edit.set_shape(first, nodes.resolve(copy).output_shapes[0])
    return nodes.replace_node(node, ACTIVATE_ROWS, features=first, joined=last, count=count)


def _adopt_epilogue(node: ir.Node, count: ir.Value, in_fp32: set[ir.Node]) -> None:
    """Puts a copy before the node, and keeps that only if the node folds into it."""
    x = row_inputs(node)[0]
    layer = nodes.emit_node(edit.Emitter(node), ACTIVATE_ROWS, features=x, count=count)
    copy, layer.name = layer.outputs[0], node.name
    copy.type, copy.shape = x.type, x.shape
    in_fp32.update([layer] * (node in in_fp32))
    for reader in (node, *(node.successors() if _is_gate(node) else ())):
        reader.replace_input_with(list(reader.inputs).index(x), copy)
    if not _fold_followers(layer, in_fp32):
        copy.replace_all_uses_with(x)
        edit.discard(layer)


def _only_activates(node: ir.Node) -> bool:
    if nodes.operator_of(node) is not ACTIVATE_ROWS or nodes.own_attributes(node)["function"] != "none":
        return False
    return not any(nodes.get_input(node, port) for port in ("scale", "bias", "residual"))


def _is_copy(node: ir.Node) -> bool:
    return _only_activates(node) and nodes.own_attributes(node)["activation"] == NONE


def _hand_on_activation(node: ir.Node, in_fp32: set[ir.Node]) -> None:
    """A GELU was adopted before the layer that it follows."""
    x = edit.inputs_of(node)[0]
    source = x.producer()
    if source is None or nodes.operator_of(source) not in (SPARSE_CONV, ACTIVATE_ROWS) or not _only_activates(node):
        return
    is_free = nodes.own_attributes(source)["activation"] == NONE and edit.sole_consumer(x) is node
    if is_free and (source in in_fp32) == (node in in_fp32) and nodes.get_input(node, "joined") is None:
        nodes.set_attributes(source, **{name: nodes.own_attributes(node)[name] for name in ACTIVATION})
        edit.substitute(node.outputs[0], x)


def _read_join(layer: ir.Node) -> None:
    """Lets a layer read the two parts of a join itself."""
    source = edit.inputs_of(layer)[0].producer()
    if source is None or nodes.get_input(layer, "joined") is not None:
        return
    parts = row_inputs(source) if edit.is_op(source, "Concat") or _is_copy(source) else []
    widths = [_width(part) for part in parts]
    if len(parts) == 2 and (can_join(*widths) if nodes.operator_of(layer) is SPARSE_CONV else all(widths)):
        nodes.set_input(layer, "joined", parts[1])
        nodes.set_input(layer, "features", parts[0])
