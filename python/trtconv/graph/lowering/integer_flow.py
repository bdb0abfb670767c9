"""Which integers of a graph an IntegerProgram can compute, and which of them need more than 32 bits."""

import numpy as np
import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import INT64, MOVES, RESHAPES
from trtconv.graph.lowering import integers
from trtconv.graph.lowering.steps import is_arithmetic, is_step
from trtconv.graph.rows import ranges
from trtconv.graph.rows.padding import SEES_PADDING

INT32_RANGE, _INT64_RANGE = ranges.of_type(ir.DataType.INT32), ranges.between(-(2**63), 2**63 - 1)
SORTS = ("TopK", "Unique")
_LONG_SHIFT = 2**16  # In a graph without bitwise nodes, a smaller power of two is taken for the length of an axis.


def moved(node: ir.Node) -> list[ir.Value]:
    """The INT64 inputs whose elements it only moves."""
    inputs = edit.inputs_of(node)[: None if node.op_type == "Concat" else 1]
    return inputs if edit.is_op(node, *MOVES, *SORTS) and inputs[0].dtype == INT64 else []


def _is_wide_constant(value: ir.Value) -> bool:
    array = edit.constant(value) if value.dtype == INT64 else None
    return array is not None and bool((array != array.astype(np.int32)).any())


def _is_only_compared(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        edit.is_op(reader, "ArgMax", "ArgMin", "ReduceMax", "ReduceMin")
        or (edit.is_op(reader, "Slice") and index > 0)
        or (edit.is_op(reader, *RESHAPES) and _is_only_compared(reader.outputs[0]))
        for reader, index in value.uses()
    )


def _fills_with_an_end(node: ir.Node) -> bool:
    """TensorRT 8 clamps such a constant, which keeps its meaning in a search for an extreme, or as a slice's end."""
    fills = (
        edit.is_op(node, "Concat", "Where") and node.outputs[0].dtype == INT64 and _is_only_compared(node.outputs[0])
    )
    arrays = map(edit.constant, node.inputs if fills else ())
    return any(array is not None and np.isin(array, [*map(int, _INT64_RANGE)]).any() for array in arrays)


class IntegerFlow:
    """TensorRT 8 computes INT64 tensors in 32 bits, without a word. Shifts, masks and keys are what leaves that range.

    Attributes:
        steps: The element-wise nodes on integers that depend on the data, in their order.
        exact: For TensorRT 8, the nodes that are connected to a shift, a mask or a key, and so must keep all bits.
    """

    def __init__(self, model: ir.Model, has_int64: bool) -> None:
        self._has_int64, self._ranges = has_int64, dict[ir.Value, ranges.Range]()
        data, on_data = set(model.graph.inputs), []
        for node in edit.walk(model):
            if not edit.is_op(node, "Shape", "Size") and not data.isdisjoint(edit.read_by(node)):
                data.update(node.outputs)
                on_data += [] if _fills_with_an_end(node) else [node]
        self.steps = dict.fromkeys(filter(is_step, on_data))
        has_bitwise = any(node.op_type in integers.BITWISE for node in self.steps)
        self.exact = set() if has_int64 else self._connected(on_data, 2 if has_bitwise else _LONG_SHIFT)
        for node in on_data if self.exact or has_bitwise else ():
            self._follow(node)

    def range(self, value: ir.Value) -> ranges.Range:
        if (array := edit.constant(value)) is not None and array.size and array.dtype.kind in "biu":
            return ranges.between(int(array.min()), int(array.max()))
        return self._ranges.get(value) or self._of_type(value, self._has_int64)

    def is_wide(self, value: ir.Value) -> bool:
        return value.dtype == INT64 and not _lies_in(self.range(value), INT32_RANGE)

    def _of_type(self, value: ir.Value, keeps_bits: bool) -> ranges.Range:
        return ranges.of_type(value.dtype) if value.dtype != INT64 else _INT64_RANGE if keeps_bits else INT32_RANGE

    def _follow(self, node: ir.Node) -> None:
        if node not in self.steps and not moved(node):
            return
        found = ranges.of_outputs(node, self.range, lambda value: edit.shape_of(value) or ())
        for index, value in enumerate(node.outputs[: 1 if node.op_type in SORTS else None]):
            whole = self._of_type(value, self._has_int64 or node in self.exact)
            self._ranges[value] = found[index] if index < len(found) and _lies_in(found[index], whole) else whole

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        if edit.is_op(node, "ReduceSum"):
            return edit.inputs_of(node)[:1]
        return edit.inputs_of(node) if is_arithmetic(node) else moved(node)

    def _connected(self, on_data: list[ir.Node], least_shift: int) -> set[ir.Node]:
        """Through INT64 tensors."""
        links = {node: [x for x in self._operands(node) if x.dtype == INT64] for node in on_data}
        pending = [node for node, operands in links.items() if operands and _may_widen(node, operands, least_shift)]
        found = set(pending)
        while pending:
            node = pending.pop()
            results = node.outputs[: 1 if node.op_type in SORTS else None]
            readers = [each for value in results for each in value.consumers() if value in links.get(each, ())]
            makers = [
                value.producer() for value in links[node] if value.index() == 0 or not edit.producer(value, *SORTS)
            ]
            new = {each for each in (*readers, *makers) if each in links and self._operands(each)} - found
            found |= new
            pending += new
        return found


def _lies_in(inner: ranges.Range, outer: ranges.Range) -> bool:
    return all(end.is_Integer and outer.low <= end <= outer.high for end in inner)


def _may_widen(node: ir.Node, operands: list[ir.Value], least_shift: int) -> bool:
    if node.op_type in (*integers.BITWISE, *SORTS) or any(map(_is_wide_constant, operands)):
        return True
    least = _LONG_SHIFT if SEES_PADDING in node.metadata_props else least_shift
    factors = [x for x in map(edit.constant, operands) if x is not None and x.size and node.op_type == "Mul"]
    is_power = node.op_type == "Pow" and integers.power_of_two(operands[0]) is not None
    return is_power or any(x.max() >= least and not (x & (x - 1)).any() for x in factors)
