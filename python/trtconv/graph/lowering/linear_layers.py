"""TensorRT 8 runs a linear layer as a convolution, with needless passes in two cases. These rewrites avoid them."""

import collections
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.int8.pairs import is_quantised
from trtconv.graph.kinds import FLOAT, HALF
from trtconv.operators.packing import CHANNEL_ALIGNMENT
from trtconv.operators.shapes import unknown
from trtconv.operators.volumetric import CONV

_LEAST_CHANNELS = 128  # With fewer, our tiles would be partly empty.


class _Linear(NamedTuple):
    product: ir.Node
    add: ir.Node
    weight: Array  # As a convolution's.
    bias: Array

    @property
    def input(self) -> ir.Value:
        return edit.inputs_of(self.product)[0]


def adopt_sibling_layers(model: ir.Model, in_fp32: Collection[ir.Node]) -> None:
    """Runs half-precision layers that share their input on our kernel, if the model has plugins anyway.

    TensorRT would merge them, and then copy each one's part out of the result.
    """
    siblings = collections.defaultdict(list)
    for layer in _layers(model) if any(nodes.our_nodes(model)) else ():
        is_wide = all(size >= _LEAST_CHANNELS and size % CHANNEL_ALIGNMENT == 0 for size in layer.weight.shape[:2])
        if is_wide and layer.product not in in_fp32 and layer.add not in in_fp32:
            siblings[layer.input].append(layer)
    for layer in [layer for layers in siblings.values() if len(layers) > 1 for layer in layers]:
        _replace(layer, layer.add, _on_our_kernel)


def fuse_relus(model: ir.Model) -> None:
    """Takes a model with a precision. TensorRT would reshape a layer's result before its ReLU, and so not fuse them."""
    readers = [(layer, edit.sole_consumer(layer.add.outputs[0])) for layer in _layers(model)]
    found = [(layer, relu) for layer, relu in readers if relu and edit.is_op(relu, "Relu")]
    for layer, relu in found:
        _replace(layer, relu, lambda emit, *inputs: emit("Relu", emit("Conv", *inputs, kernel_shape=[1, 1])))
    if found:
        canonicalize.finish(model)


def _layers(model: ir.Model) -> Iterator[_Linear]:
    """Each MatMul of more than two axes with a constant matrix, to which a constant bias is added."""
    for product in () if is_quantised(model) else edit.walk(model, "MatMul"):
        x, add = edit.inputs_of(product)[0], edit.sole_consumer(product.outputs[0])
        if add is None or not edit.is_op(add, "Add") or edit.rank_of(x) < 3 or x.dtype not in (FLOAT, HALF):
            continue
        weight, bias = edit.constant(product.inputs[1]), edit.constant(edit.other_input(add, product.outputs[0]))
        if (
            weight is not None
            and bias is not None
            and weight.ndim == 2
            and weight.size
            and bias.shape == weight.shape[1:]
        ):
            yield _Linear(product, add, weight.T[..., np.newaxis, np.newaxis], bias)


def _replace(layer: _Linear, last: ir.Node, convolve: Callable[..., ir.Value]) -> None:
    """Each row becomes an image of one pixel."""
    emit, x, (columns, channels) = edit.Emitter(layer.product), layer.input, layer.weight.shape[:2]
    rows = emit("Reshape", x, [-1, channels, 1, 1])
    edit.set_shape(rows, (unknown(), channels, 1, 1))
    result = convolve(emit, rows, emit.constant(layer.weight), emit.constant(layer.bias))
    shape = emit("Concat", emit("Gather", emit("Shape", x), list(range(edit.rank_of(x) - 1))), [columns], axis=0)
    edit.substitute(last.outputs[0], emit("Reshape", result, shape))


def _on_our_kernel(emit: edit.Emitter, rows: ir.Value, weight: ir.Value, bias: ir.Value) -> ir.Value:
    result = nodes.emit_node(emit, CONV, input=rows, weight=weight, bias=bias).outputs[0]
    result.type = rows.type
    edit.set_shape(result, (unknown(), *(edit.shape_of(bias) or ()), 1, 1))
    return result
