"""The capacity of each layer that can give more rows than it takes."""

import math
import numbers
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtconv.errors import Error, quoted
from trtconv.graph import edit, nodes
from trtconv.graph.folding.constants import fold_constants
from trtconv.graph.folding.sizes import Sizes
from trtconv.graph.rows.axes import reshaped_axis
from trtconv.graph.rows.following import SELECTING, counts_of
from trtconv.graph.rows.grids import bounded_levels
from trtconv.graph.rows.padding import CAPACITY, LARGEST
from trtconv.graph.rows.shaping import sized_by_data
from trtconv.operators.shapes import is_static
from trtconv.operators.sparse import OPEN, SPARSE_SITES, TO_DENSE, can_grow, growth, reach
from trtconv.signature import Profile

# Rows for every layer, or by the name of a layer or a module, where "" stands for the others.
Capacity = int | Mapping[str, int]

# By default no tensor with a layer's rows is larger, counted in FP32.
TENSOR_BYTES = 256 * 2**20


def sized_layers(model: ir.Model) -> list[ir.Node]:
    """Those that can have a capacity."""
    return [node for node, _ in nodes.our_nodes(model, SPARSE_SITES)]


def growing_layers(model: ir.Model) -> list[ir.Node]:
    """Those that need one."""
    return [node for node in sized_layers(model) if can_grow({**SPARSE_SITES.defaults, **edit.attributes_of(node)})]


def is_within(layer: str, name: str) -> bool:
    return not name or f"{layer}/".startswith((f"{name}/", f"{name}."))


def _set(node: ir.Node, rows: int) -> None:
    node.attributes.pop("batch_size", None)
    nodes.set_attributes(node, capacity=rows)


def set_capacity(model: ir.Model, capacity: Capacity) -> None:
    """The longest name that fits a layer counts. A selection needs one, and a layer that cannot grow its very own.

    Shapes must be inferred afterwards.
    """
    named, layers = capacity if isinstance(capacity, Mapping) else {"": capacity}, growing_layers(model)
    chosen, standard = dict[ir.Node, int](), [*edit.walk(model, *SELECTING), *sized_by_data(model)]
    for name, rows in sorted(named.items(), key=lambda item: len(item[0])):
        if not isinstance(rows, numbers.Integral) or not 1 <= rows <= LARGEST:
            raise Error(f"the capacity is {rows!r}, but must be from 1 to 2^27 rows.")
        found = [node for node in layers if is_within(node.name or "", name)]
        found += [node for node in sized_layers(model) if name and node.name == name]
        within = [node for node in standard if name and is_within(node.name or "", name)]
        for node in within:
            node.metadata_props[CAPACITY] = str(rows)
        if name and not found and not within:
            known = quoted([node.name or "" for node in (*sized_layers(model), *standard)]) or "none"
            raise Error(f"'{name}' has no layer with a capacity. The model's are: {known}.")
        chosen |= dict.fromkeys(found, int(rows))
    change_capacities(model, chosen)


def change_capacities(model: ir.Model, chosen: Mapping[ir.Node, int]) -> None:
    stale, settled = set(), set()
    for node in edit.walk(model):
        if node in chosen:
            stale.add(node.outputs[0])
            if nodes.own_attributes(node)["capacity"] != OPEN:
                settled.add(node.outputs[0])
            _set(node, chosen[node])
        elif stale.intersection(node.inputs) and nodes.operator_of(node) is not TO_DENSE:
            stale.update(node.outputs)
            if settled.intersection(node.inputs):
                settled.update(node.outputs)
                _free_rows(node)
    for value in stale:
        value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))


def _free_rows(node: ir.Node) -> None:
    """A file that has a capacity already may spell it out in the shape that it gives its columns."""
    rest = (edit.shape_of(node.outputs[0]) or ())[1:]
    if edit.is_op(node, "Reshape") and is_static(rest) and reshaped_axis(node, 0) == 0:
        node.replace_input_with(1, edit.Emitter(node).constant(np.array([-1, *rest], np.int64)))


def choose_capacities(model: ir.Model, profiles: Mapping[str, Profile]) -> list[str]:
    """Sets those that are open. Gives a line about each."""
    if not any(node.attributes.get_int("capacity") == OPEN for node in growing_layers(model)):
        return []
    trial = model.clone()
    widths = _row_bytes(trial)
    frames = {node.name: count for node, count in bounded_levels(model).items()}
    for value in trial.graph.inputs:
        if value.name and value.name in profiles:
            value.shape = ir.Shape(profiles[value.name][2])
    fold_constants(trial)
    sizes, layers, chosen = Sizes(trial), set(growing_layers(trial)), {}
    for node in edit.walk(trial):
        if node in layers and nodes.own_attributes(node)["capacity"] == OPEN:
            needed = _most_rows(node, frames.get(node.name))
            # Twice the network's input is never too much.
            rows = min(needed, max(TENSOR_BYTES // widths[node.outputs[1]], 2 * _input_rows(node)), LARGEST)
            chosen[node.name or ""] = max(int(rows), 1), rows == needed
            _set(node, max(int(rows), 1))
        sizes.visit(node)
    change_capacities(model, {node: chosen[node.name][0] for node in growing_layers(model) if node.name in chosen})
    fold_constants(model)
    limited = f"limited to {TENSOR_BYTES >> 20} MiB a tensor"
    return [
        f"Capacity of {name}: {rows} rows ({'enough for any input' if enough else limited})"
        for name, (rows, enough) in chosen.items()
    ]


def _rows(value: ir.Value | None) -> float:
    rows = (edit.shape_of(value) or (None,))[0]
    return rows if isinstance(rows, int) else math.inf


def _input_rows(node: ir.Node) -> float:
    rows = _rows(nodes.get_input(node, "like") or node.inputs[0])
    return rows if rows < math.inf else 0


def _row_bytes(model: ir.Model) -> dict[ir.Value, int]:
    """By a count, the widest row that it counts."""
    widths: dict[ir.Value, int] = {}
    for value, rows in counts_of(model).items():
        sizes = [size for axis, size in enumerate(edit.shape_of(value) or ()) if axis != rows.axis]
        width = 4 * math.prod(size for size in sizes if isinstance(size, int))
        widths[rows.count] = max(widths.get(rows.count, 128), width)  # The table of sites takes about that much.
    return widths


def _most_rows(node: ir.Node, frames: int | None) -> float:
    """A site of any earlier layer spreads over a box, which later strides keep small. Nor can the grid overflow."""
    attributes, chain = nodes.own_attributes(node), [node]
    while (source := edit.inputs_of(chain[0])[0].producer()) and nodes.operator_of(source) is SPARSE_SITES:
        if not can_grow(nodes.own_attributes(source)):
            break
        chain.insert(0, source)
    bounds = [_rows(node.inputs[0]) * growth(attributes)]
    for start, first in enumerate(chain):
        extent = None
        for layer in chain[start:]:
            extent = reach(nodes.own_attributes(layer), extent)
        bounds.append(_rows(first.inputs[0]) * math.prod(extent or ()))
    if frames:
        bounds.append(frames * math.prod(attributes["spatial_shape"]))
    elif attributes["rule"] == "spconv" and attributes["batch_size"]:
        # A model that never makes a dense tensor may get more frames than it states.
        bounds.append(max(attributes["batch_size"] * math.prod(attributes["spatial_shape"]), 2 * _input_rows(node)))
    return min(bounds)
