"""Linear layers of point-cloud models as 1x1 convolutions, for TensorRT 8.

It would compile them together with the model's masks and flags, and that compiler fails without cuBLASLt 11.
"""

from collections.abc import Callable

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.int8.pairs import DQ, Q
from trtconv.graph.lowering.site import Site
from trtconv.operators.sparse import HARD_VOXELIZE, SPARSE_MAP, VOXELIZE


def _pair_before(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """What the Q/DQ pair that gives `value` is of, and its nodes in order. There may be only a DQ, or neither."""
    found: list[ir.Node] = []
    for op_type in (DQ, Q):
        if (node := edit.producer(value, op_type)) is None:
            break
        value, found = edit.inputs_of(node)[0], [node, *found]
    return value, found


def _inside_pair(emit: Site, value: ir.Value, change: Callable[[ir.Value], ir.Value], axis: int) -> ir.Value:
    """TensorRT wants a pair right before its layer. `axis` is where that of a pair by channel has moved."""
    source, pair = _pair_before(value)
    value = change(source)
    for node in pair:
        moved = {"axis": axis} if edit.shape_of(node.inputs[1]) else {}
        (value,) = emit.node(node.op_type, [value, *node.inputs[1:]], edit.attributes_of(node) | moved).outputs
        value.type = node.outputs[0].type
    return value


def _has_masks(model: ir.Model) -> bool:
    is_sparse = any(nodes.our_nodes(model, VOXELIZE, SPARSE_MAP))
    return any(nodes.our_nodes(model, HARD_VOXELIZE)) or (is_sparse and any(edit.walk(model, "Where")))


def as_convolution(node: ir.Node, emit: Site) -> None:
    """Of a MatMul or a Gemm on rows, or on the points of voxels."""
    (x, factor, *bias), attributes = edit.inputs_of(node), edit.attributes_of(node)
    (stored, pair), shape = _pair_before(factor), edit.shape_of(x) or ()
    weight, outputs_axis = edit.constant(stored), 1 - attributes.get("transB", 0)
    if weight is None or weight.ndim != 2 or len(shape) not in (2, 3) or not _has_masks(emit.model):
        return
    filters = (weight.T if outputs_axis else weight)[:, :, None, None].copy()
    if (
        not all(isinstance(size, int) for size in shape[1:-1])
        or (attributes.get("alpha", 1), attributes.get("beta", 1), attributes.get("transA", 0)) != (1, 1, 0)
        or any(edit.constant(value) is None or edit.shape_of(value) != filters.shape[:1] for value in bias)
        or len(_pair_before(x)[1]) == 1
        or any(edit.shape_of(step.inputs[1]) != () for step in _pair_before(x)[1])
        or any(
            edit.shape_of(step.inputs[1]) and step.attributes.get_int("axis", 1) % 2 != outputs_axis for step in pair
        )
        or node.outputs[0].dtype not in (None, ir.DataType.FLOAT, ir.DataType.FLOAT16)
    ):
        return
    points = _inside_pair(emit, x, lambda rows: emit("Reshape", rows, [-1, filters.shape[1], 1, 1]), 1)
    kernel = _inside_pair(emit, factor, lambda _: emit.constant(filters), 0)
    layer = emit.node("Conv", [points, kernel, *bias], {"kernel_shape": [1, 1]})
    layer.name, layer.outputs[0].type = node.name, node.outputs[0].type
    edit.substitute(node.outputs[0], emit("Reshape", layer.outputs[0], [-1, *shape[1:-1], len(filters)]))
