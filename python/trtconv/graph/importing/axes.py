"""What a file says of its axes is often loose or out of date. Folds rely on it, so it is put right first."""

import onnx_ir as ir

from trtconv.graph import edit, inference

_PLACEHOLDERS = (None, "", "?", "None", "-1")


def _computed(model: ir.Model) -> list[ir.Value]:
    return [value for node in edit.walk(model) for value in node.outputs]


def _is_unknown(size: int | ir.SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in _PLACEHOLDERS


def name_dynamic_axes(model: ir.Model) -> None:
    """Exporters write a dynamic axis as -1, as "?" or as nothing. Each of an input's gets a name of its own."""
    for value in (*model.graph.inputs, *_computed(model)):
        if value.shape is not None and any(map(_is_unknown, value.shape)):
            names = [f"{value.name}_axis{axis}" if value.is_graph_input() else None for axis in range(len(value.shape))]
            value.shape = ir.Shape(
                [name if _is_unknown(size) else size for name, size in zip(names, value.shape, strict=True)]
            )


def drop_stale_shapes(model: ir.Model) -> None:
    """People make a batch dynamic, or an image larger, by editing the input alone. The other shapes then lie.

    If none does, they are kept for the axes that ONNX's inference cannot work out.
    """
    declared = {value: value.shape for value in _computed(model)}
    for value in declared:
        value.shape = None
    inference.infer(model, check=False)
    free = {size for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    pairs = {
        value: list(zip(shape, value.shape, strict=True))
        for value, shape in declared.items()
        if shape is not None and value.shape is not None and len(shape) == len(value.shape)
    }

    def is_known(size: int | ir.SymbolicDim) -> bool:
        return isinstance(size, int) or size in free

    stale = any(isinstance(old, int) and old != new and is_known(new) for axes in pairs.values() for old, new in axes)
    for value, shape in declared.items():
        if not stale and value in pairs and not value.is_graph_output():
            value.shape = ir.Shape([new if is_known(new) else old for old, new in pairs[value]])
        elif not stale:
            value.shape = shape if shape is not None else value.shape
        elif value.shape is None and shape is not None:  # It follows another plugin, and its rank still holds.
            value.shape = ir.Shape([None] * len(shape))
