"""Sparse tensors in a graph have room for more rows than are real. This follows those, and reports their counts."""

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.operators.sparse import SPARSE_CONV, SPARSE_MAP, SPARSE_POOL, SPARSE_SITES, TO_DENSE, VOXELIZE
from trtconv.signature import COUNT_SUFFIX, OVERFLOW_SUFFIX

Counts = dict[ir.Value, ir.Value]  # For each padded tensor, the count of its real rows.

_ELEMENTWISE = (
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Div", "Dropout", "Elu", "Equal", "Erf",
    "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "Max", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu",
    "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where",
)  # fmt: skip
# By the default of their `axis`.
_ALONG_AN_AXIS = {
    "ArgMax": 0,
    "ArgMin": 0,
    "Concat": 0,
    "Gather": 0,
    "LayerNormalization": -1,
    "LogSoftmax": -1,
    "LpNormalization": -1,
    "Softmax": -1,
    "Split": 0,
    "TopK": -1,
}


def expose_counts(model: ir.Model) -> None:
    """Adds an output with the count of each padded output, and one with each flag of overflow."""
    graph, wanted = model.graph, {}
    counts = follow_counts(model)
    for value in graph.outputs:
        if value in counts:
            wanted[f"{value.name}{COUNT_SUFFIX}"] = counts[value]
    for node, operator in nodes.our_nodes(model, SPARSE_SITES, VOXELIZE):
        attributes = nodes.own_attributes(node)
        if attributes["capacity"] if operator is VOXELIZE else attributes["rule"] == "spconv":
            if node.graph is not graph:
                with nodes.at_layer(node):
                    raise Error("a layer that can run out of rows cannot be inside a condition or a loop.")
            wanted[f"{node.name}{OVERFLOW_SUFFIX}"] = node.outputs[-1]
    for name, source in wanted.items():
        if name not in {value.name for value in graph.outputs}:
            copy = edit.Emitter(graph)("Identity", source)
            copy.name, copy.shape = name, ir.Shape([1])
            graph.outputs.append(copy)


def set_capacity(model: ir.Model, rows: int) -> None:
    """For every layer that can grow the rows. Shapes must be inferred again afterwards."""
    if not 1 <= rows <= 2**27:
        raise Error(f"the capacity is {rows}, but must be from 1 to 2^27 rows.")
    stale = set()
    for node in edit.walk(model):
        if nodes.operator_of(node) is SPARSE_SITES and nodes.own_attributes(node)["rule"] == "spconv":
            edit.set_attributes(node, capacity=rows)
            stale.add(node.outputs[0])
        elif stale.intersection(node.inputs) and nodes.operator_of(node) is not TO_DENSE:
            stale.update(node.outputs)
    for value in stale:
        value.shape = None


def follow_counts(model: ir.Model) -> Counts:
    counts: Counts = {}
    for node, kind in nodes.our_nodes(model, SPARSE_CONV, SPARSE_POOL, SPARSE_MAP):
        # The model's own inputs may be padded too.
        source = node if kind is SPARSE_MAP else edit.inputs_of(node)[1].producer()
        if (
            source is not None
            and nodes.operator_of(source) is SPARSE_MAP
            and (count := nodes.get_input(source, "input_count"))
        ):
            counts[edit.inputs_of(node)[0]] = count
    for node in edit.walk(model):
        operator, padded = nodes.operator_of(node), [value for value in edit.inputs_of(node) if value in counts]
        if operator in (VOXELIZE, SPARSE_SITES):
            counts.update(dict.fromkeys(node.outputs[:-2], node.outputs[-2]))
        elif operator in (SPARSE_CONV, SPARSE_POOL):
            if count := nodes.get_input(node, "count"):
                counts[node.outputs[0]] = count
        elif padded and operator not in (SPARSE_MAP, TO_DENSE) and not edit.is_op(node, "Shape"):
            if len({counts[value] for value in padded}) > 1 or not _keeps_rows_apart(node, padded):
                with nodes.at_layer(node):
                    raise Error(
                        "it mixes the rows of a sparse tensor, which in an engine has unused rows after the real ones. "
                        "Make the tensor dense first, or do this step on the engine's outputs."
                    )
            counts.update(dict.fromkeys(node.outputs, counts[padded[0]]))
    return counts


def _keeps_rows_apart(node: ir.Node, padded: list[ir.Value]) -> bool:
    shapes, output = [edit.shape_of(value) for value in padded], edit.shape_of(node.outputs[0])
    first = shapes[0]
    if node.domain != edit.STANDARD or not first or not output:
        return False
    if node.op_type in _ELEMENTWISE:
        return all(shape is not None and len(shape) == len(output) for shape in shapes)
    if node.op_type != "Concat" and padded != [node.inputs[0]]:
        return False
    if node.op_type in ("BatchNormalization", "Gemm", "MatMul"):
        return (
            len(first) == len(output) >= 2
            and not node.attributes.get_int("transA", 0)
            and not node.attributes.get_int("training_mode", 0)
        )
    if node.op_type in ("Reshape", "Flatten"):
        return edit.same_shape(first[:1], output[:1]) or (edit.integers(node, 1, "shape") or [-1])[0] == 0
    if node.op_type in _ALONG_AN_AXIS:
        axes: list[int] | None = [node.attributes.get_int("axis", _ALONG_AN_AXIS[node.op_type])]
    elif node.op_type == "Slice":
        axes = edit.integers(node, 3, "axes")
    elif node.op_type.startswith("Reduce") or node.op_type in ("Squeeze", "Unsqueeze"):
        axes = edit.integers(node, 1, "axes")
    else:
        return False
    return bool(axes) and all(axis % max(len(first), len(output)) != 0 for axis in axes or ())
