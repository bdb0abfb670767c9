"""Which tensors hold data, and which follow a decision that the least rounding can turn."""

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.precision.rules import FLOATS
from trtconv.operators.points import KNN

_SELECTIONS = ("TopK", "NonMaxSuppression", "NonZero", "Compress", "Unique")
_MASKS = (
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "Round", "Sign",
)  # fmt: skip


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def _nested(node: ir.Node) -> list[ir.Node]:
    graphs = [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]
    return [node, *(inner for graph in graphs for inner in graph.all_nodes())]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from its graph."""
    values = [value for inner in _nested(node) for value in edit.inputs_of(inner)]
    return [value for value in dict.fromkeys(values) if value.graph is node.graph]


def _selects(node: ir.Node) -> bool:
    """Other people's plugins for NMS have that word in their names."""
    return any(edit.is_op(inner, *_SELECTIONS) or "nms" in inner.op_type.lower() for inner in _nested(node))


class Decisions:
    """
    Attributes:
        selected: The tensors after a TopK, an NMS or the like, whose order and size rounding can change.
        masked: The tensors after a hard mask.
        masks: The nodes before any selection that make hard masks: thresholds, labels and indices.
        before_decisions: The float tensors that masks and selections, and the layers after selections, read.
        layers: The nodes before any selection that make floats from data.
    """

    def __init__(self, model: ir.Model) -> None:
        self._data: set[ir.Value] = set(
            model.graph.inputs
        )  # These depend on the inputs' values, not only their shapes.
        self._inexact: set[ir.Value] = {value for value in model.graph.inputs if value.dtype in FLOATS}
        self.selected: set[ir.Value] = set()
        self.masked: set[ir.Value] = set()
        self.masks: list[ir.Node] = []
        self.layers: list[ir.Node] = []
        self.before_decisions: list[ir.Value] = []
        for node in model.graph:
            self._visit(node, reads(node))
        self.before_decisions = list(dict.fromkeys(self.before_decisions))

    def holds_floats(self, value: ir.Value | None) -> bool:
        return value in self._data and value is not None and value.dtype in FLOATS and value not in self.selected

    def _visit(self, node: ir.Node, read: list[ir.Value]) -> None:
        from_data = not self._data.isdisjoint(read) and not edit.is_op(node, "Shape", "Size")
        inexact = from_data and not self._inexact.isdisjoint(read)
        computed = [value for value in read if self.holds_floats(value) and value.producer() is not None]
        if from_data:
            self._data.update(node.outputs)
            self._inexact.update(value for value in node.outputs if inexact or value.dtype in FLOATS)
        if not self.selected.isdisjoint(read) or (inexact and _selects(node)):
            self.selected.update(node.outputs)
            self.before_decisions += computed
            return
        # These two read a model's input without rounding it.
        to_integers = (edit.is_op(node, "Cast") and node.outputs[0].dtype not in FLOATS) or nodes.operator_of(
            node
        ) is KNN
        if (edit.is_op(node, *_MASKS) and any(map(self.holds_floats, read))) or (to_integers and computed):
            self.masks.append(node)
            self.masked.update(node.outputs)
            self.before_decisions += computed
        elif from_data and not self.masked.isdisjoint(read):
            self.masked.update(node.outputs)
        if any(map(self.holds_floats, node.outputs)):
            self.layers.append(node)
