"""A video model views its frames as [1, frame, channel, height, width] to pick or to join them.

TensorRT would leave its channels-last layout for each such view, so these rewrites stay with four axes.
"""

import onnx_ir as ir

from trtconv.graph import canonicalize, edit
from trtconv.graph.folding.indexing import stacked


def drop_frame_axes(model: ir.Model) -> None:
    found = [(_picked if node.op_type == "Gather" else _joined)(node) for node in edit.walk(model, "Gather", "Reshape")]
    if any(found):
        canonicalize.finish(model)


def _picked(gather: ir.Node) -> bool:
    """`x.view(1, t, c, h, w)[:, i]` is a slice of `x`."""
    view, index = edit.producer(gather.inputs[0], "Reshape"), edit.constant(edit.input_at(gather, 1))
    if view is None or index is None or index.ndim or gather.attributes.get_int("axis", 0) not in (1, -4):
        return False
    shape = edit.shape_of(view.inputs[0]) or ()
    if len(shape) != 4 or not isinstance(count := shape[0], int) or not -count <= index < count:
        return False
    if not edit.same_shape(edit.shape_of(view.outputs[0]), (1, *shape)):
        return False
    first = int(index) % count
    edit.substitute(gather.outputs[0], edit.Emitter(gather)("Slice", view.inputs[0], [first], [first + 1], [0]))
    return True


def _joined(view: ir.Node) -> bool:
    """A view of `stack(frames, 1)` with the frames in its batch, or in its channels, is a concatenation."""
    frames = stacked(view.inputs[0], 1) or []
    shape, wanted = edit.shape_of(frames[0]) or () if frames else (), edit.shape_of(view.outputs[0]) or ()
    if len(shape) != 4 or not edit.same_shape(shape[2:], wanted[2:]):
        return False
    in_batch = shape[0] == 1 and wanted[:2] == (len(frames), shape[1])
    if not in_batch and wanted[:2] != (shape[0], len(frames) * shape[1]):
        return False
    edit.substitute(view.outputs[0], edit.Emitter(view)("Concat", *frames, axis=0 if in_batch else 1))
    return True
