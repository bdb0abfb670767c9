"""Rewrites what TensorRT-RTX would fail on."""

import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def adapt_for_rtx(model: ir.Model) -> None:
    """Its compiler fails an internal check where channels-last volumes of plugins are joined, as in a U-Net's skips.

    It builds the same join written with the channels as the last axis.
    """
    for node in edit.walk(model, "Concat"):
        parts, joined = edit.inputs_of(node), node.outputs[0]
        neighbours = [*(part.producer() for part in parts), *joined.consumers()]
        is_volume = len(edit.shape_of(joined) or ()) == 5 and joined.dtype in _NARROW
        if is_volume and node.attributes.get_int("axis") in (1, -4) and any(map(nodes.operator_of, neighbours)):
            emit = edit.Emitter(node)
            moved = [emit("Transpose", part, perm=[0, 2, 3, 4, 1]) for part in parts]
            edit.substitute(joined, emit("Transpose", emit("Concat", *moved, axis=4), perm=[0, 4, 1, 2, 3]))
    canonicalize.finish(model)
