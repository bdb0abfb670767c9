"""TensorRT 8 runs a linear layer as a convolution, but reshapes its result before a ReLU, which then takes a pass."""

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit
from trtconv.graph.int8.pairs import is_quantised
from trtconv.graph.kinds import FLOAT, HALF


def fuse_relus(model: ir.Model) -> None:
    """Takes a model with a precision, and writes those layers as convolutions itself."""
    relus = [] if is_quantised(model) else edit.walk(model, "Relu")
    if sum(map(_as_convolution, relus)):
        canonicalize.finish(model)


def _as_convolution(relu: ir.Node) -> bool:
    add = edit.producer(relu.inputs[0], "Add")
    product = next(filter(None, (edit.producer(term, "MatMul") for term in add.inputs)), None) if add else None
    if not add or not product or not all(edit.sole_consumer(node.outputs[0]) for node in (add, product)):
        return False
    x, weight = edit.inputs_of(product)[0], edit.constant(product.inputs[1])
    bias = edit.constant(edit.other_input(add, product.outputs[0]))
    if weight is None or bias is None or weight.ndim != 2 or bias.shape != weight.shape[1:] or not weight.size:
        return False
    if (rank := edit.rank_of(x)) < 3 or x.dtype not in (FLOAT, HALF):
        return False
    emit = edit.Emitter(product)
    rows = emit("Reshape", x, [-1, len(weight), 1, 1])
    result = emit("Relu", emit("Conv", rows, weight.T[..., np.newaxis, np.newaxis], bias, kernel_shape=[1, 1]))
    shape = emit("Concat", emit("Gather", emit("Shape", x), list(range(rank - 1))), [len(bias)], axis=0)
    edit.substitute(relu.outputs[0], emit("Reshape", result, shape))
    return True
