"""Follows the rows of a batch from a graph's inputs, node by node."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.batches import rules
from trtconv.graph.batches.facts import Facts, Rows, UnprovedError, expect
from trtconv.graph.folding.sizes import Sizes
from trtconv.operators.shapes import symbol


class _LayerError(UnprovedError):
    """A whole sentence."""


def start(model: ir.Model) -> Facts:
    """No name of an axis is trusted. A file with a precision keeps its shapes, which its plugins no longer give."""
    settled = bool(nodes.precision_of(model))
    for index, value in enumerate(model.graph.inputs):
        shape = edit.shape_of(value) or ()
        expect(shape and not isinstance(shape[0], int), f"its input '{value.name}' has no dynamic first axis")
        if not settled:
            own = [size if isinstance(size, int) else symbol(f"input{index}_{axis}") for axis, size in enumerate(shape)]
            edit.set_shape(value, [symbol("batch"), *own[1:]])
    sizes = Sizes(model, keep=settled)
    for node in model.graph:
        sizes.visit(node)
    facts = Facts(sizes)
    facts.rows |= dict.fromkeys(model.graph.inputs, Rows(0))
    return facts


def follow(graph: Iterable[ir.Node], facts: Facts) -> None:
    for node in graph:
        try:
            if edit.subgraphs(node):
                results: Sequence[Rows | None] = _through_subgraphs(node, facts)
            elif facts.follow_sizes(node) or all(map(facts.is_shared, node.inputs)):
                continue
            else:
                results = rules.rows_of(node, facts)
        except _LayerError:
            raise
        except (UnprovedError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            reason = error if isinstance(error, UnprovedError) else "does not fit its inputs"
            raise _LayerError(f"layer '{node.name}' ({node.op_type}) {reason}") from None
        facts.rows |= {value: rows for value, rows in zip(node.outputs, results, strict=False) if rows}


def _through_subgraphs(node: ir.Node, facts: Facts) -> list[Rows | None]:
    """Every request must take the same branch, and the same number of turns."""
    graphs: Mapping[str, ir.Graph] = edit.subgraphs(node)
    deciding = node.inputs[:2] if edit.is_op(node, "If", "Loop") else node.inputs
    expect(all(map(facts.is_shared, deciding)), "decides for all rows of a batch together")
    expect(not any(map(facts.counts, node.inputs)), "uses the size of the batch")
    states = [facts.rows.get(value) if value else None for value in node.inputs[2:]]
    results = []
    for graph in graphs.values():
        facts.rows |= {value: rows for value, rows in zip(graph.inputs[2:], states, strict=False) if rows}
        follow(graph, facts)
        expect(not any(map(facts.counts, graph.outputs)), "uses the size of the batch")
        results.append([facts.rows.get(value) for value in graph.outputs])
    if not edit.is_op(node, "Loop"):
        expect(all(each == results[0] for each in results) and (edit.is_op(node, "If") or not any(results[0])))
        return results[0]
    going, *carried = results[0]
    expect(going is None and carried[: len(states)] == states)
    return [*states, *(rows and rows._replace(axis=rows.axis + 1) for rows in carried[len(states) :])]
