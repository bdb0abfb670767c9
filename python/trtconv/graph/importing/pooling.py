"""Pooling that rounds its size up, where a last window could lie wholly in the padding.

PyTorch and ONNX Runtime drop such a window. ONNX's inference keeps it before opset 22, and every size after it is then
wrong. Rounding down, with more padding at the end, says the same to all of them.
"""

import onnx_ir as ir

from trtconv.graph import edit


def settle_ceil_mode(model: ir.Model) -> None:
    for node in edit.walk(model, "AveragePool", "LpPool", "MaxPool"):
        given = edit.attributes_of(node)
        kernel = given.get("kernel_shape")
        if given.get("ceil_mode") != 1 or not isinstance(kernel, tuple) or given.get("auto_pad", "NOTSET") != "NOTSET":
            continue
        rank = len(kernel)
        strides, pads = given.get("strides", (1,) * rank), given.get("pads", (0,) * 2 * rank)
        lists = (kernel, strides, pads, given.get("dilations", (1,) * rank))
        if [len(each) if isinstance(each, tuple) else 0 for each in lists] != [rank, rank, 2 * rank, rank]:
            continue
        if set(lists[3]) != {1} or not node.inputs or not all(isinstance(n, int) for each in lists for n in each):
            continue
        rounded = [end + stride - 1 for end, stride in zip(pads[rank:], strides, strict=True)]
        ends = [min(end, taps - 1) for end, taps in zip(rounded, kernel, strict=True)]
        if ends == rounded:
            continue
        new_pads = [*pads[:rank], *ends]
        if given.get("count_include_pad"):  # The node's own padding counts in the mean, and the added one does not.
            if any(pads):
                amounts, emit = [0, 0, *pads[:rank], 0, 0, *pads[rank:]], edit.Emitter(node)
                old = model.opset_imports.get(edit.STANDARD, 1) < 11
                source = node.inputs[0]
                node.replace_input_with(0, emit("Pad", source, pads=amounts) if old else emit("Pad", source, amounts))
            new_pads = [new - own for new, own in zip(new_pads, pads, strict=True)]
            edit.set_attributes(node, count_include_pad=0)
        edit.set_attributes(node, ceil_mode=0, pads=new_pads)
