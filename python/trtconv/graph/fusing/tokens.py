"""Makes a transformer's tokens of its feature maps in one copy.

A 16-bit map lies channels-last already. TensorRT would move its channels to the front, move them back, and then join.
"""

import onnx_ir as ir

from trtconv.graph import edit, nodes
from trtconv.graph.kinds import STORAGE
from trtconv.operators.arithmetic import MAP_TOKENS, MOST_MAPS


def join_maps_as_tokens(model: ir.Model) -> None:
    """Takes a model with a precision. One without plugins is left without them."""
    for join in edit.walk(model, "Concat") if any(nodes.our_nodes(model)) else ():
        result, axis = join.outputs[0], join.attributes.get_int("axis", 0)
        arithmetic = next((name for name in ("fp16", "bf16") if STORAGE[name] == result.dtype), None)
        if join.graph is not model.graph or edit.rank_of(result) != 3 or arithmetic is None:
            continue
        maps = [_map_of_tokens(value) for value in edit.inputs_of(join)] if axis in (1, -2) else []
        if axis in (2, -1) and (turn := edit.sole_consumer(result)) and _is_transpose(turn, 0, 2, 1):
            maps, result = [_flattened_map(value) for value in edit.inputs_of(join)], turn.outputs[0]
        ports = {f"map{number}": value for number, value in enumerate(maps) if value is not None}
        if 0 < len(ports) == len(maps) <= MOST_MAPS:
            plugin = nodes.emit_plugin(edit.Emitter(join), MAP_TOKENS, arithmetic, ports)
            plugin.name = join.name
            edit.substitute(result, plugin.outputs[0])


def _is_transpose(node: ir.Node | None, *order: int) -> bool:
    return node is not None and edit.is_op(node, "Transpose") and tuple(node.attributes.get_ints("perm", ())) == order


def _map_of_tokens(tokens: ir.Value) -> ir.Value | None:
    """From `x.flatten(2).transpose(1, 2)`, or from `x.permute(0, 2, 3, 1).flatten(1, 2)`."""
    if (turn := tokens.producer()) and _is_transpose(turn, 0, 2, 1):
        return _flattened_map(edit.inputs_of(turn)[0])
    view = edit.producer(tokens, "Reshape")
    if view is None or (turn := edit.inputs_of(view)[0].producer()) is None or not _is_transpose(turn, 0, 2, 3, 1):
        return None
    source = edit.inputs_of(turn)[0]
    return source if _is_map(source, (edit.shape_of(tokens) or ())[::2]) else None


def _flattened_map(value: ir.Value) -> ir.Value | None:
    source = edit.inputs_of(view)[0] if (view := edit.producer(value, "Reshape")) else None
    return source if source and _is_map(source, (edit.shape_of(value) or ())[:2]) else None


def _is_map(value: ir.Value, batch_and_channels: tuple[object, ...]) -> bool:
    shape = edit.shape_of(value) or ()
    return len(shape) == 4 and isinstance(shape[1], int) and shape[:2] == batch_and_channels
