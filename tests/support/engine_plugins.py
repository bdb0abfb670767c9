"""Calls of the plugins that only a build makes. They have one output, and their inputs are tensors by port."""

import torch

from tests.support.kernels import Guarded
from trtconv import native
from trtconv_torch.kernels import ONNX_TYPES


def plugin_attributes(operator, arithmetic, inputs, **attributes):
    types = operator.input_types({port: ONNX_TYPES[tensor.dtype] for port, tensor in inputs.items()})
    return operator.node_attributes(attributes) | {"arithmetic": arithmetic, "input_types": types}


def describe(operator, arithmetic, inputs):
    """The output's type and shape."""
    described = [native.Tensor.of(0, ONNX_TYPES[x.dtype], native.LINEAR, x.shape) for x in inputs.values()]
    tensors = (native.Tensor * (len(inputs) + 1))(*described)
    native.Layer(operator.node_type, plugin_attributes(operator, arithmetic, inputs)).describe_outputs(tensors)
    return tensors[-1].type, tensors[-1].shape[: tensors[-1].rank]


def launch(operator, arithmetic, inputs, output, channels_last=(), **attributes):
    """Between bands of poison. `output` gives only its type and shape."""
    guarded = [Guarded(tensor.cuda(), port in channels_last) for port, tensor in (inputs | {"": output}).items()]
    for copy, tensor in zip(guarded, inputs.values(), strict=False):
        copy.view.copy_(tensor)
    layer = native.Layer(operator.node_type, plugin_attributes(operator, arithmetic, inputs, **attributes))
    tensors = (native.Tensor * len(guarded))(*(each.describe() for each in guarded))
    layer.launch(tensors, 0, torch.cuda.current_stream().cuda_stream)
    guarded[-1].check_written()
    return guarded[-1].view.cpu()


def as_plugin(operator, arithmetic, inputs):
    """As `examples.as_plugin`."""
    maps = {port.name for port in operator.inputs if port.is_map}
    tensors = [
        (ONNX_TYPES[x.dtype], int(port in maps and x.dim() in (4, 5) and x.element_size() == 2), list(x.shape))
        for port, x in inputs.items()
    ]
    kind, shape = describe(operator, arithmetic, inputs)
    attributes = plugin_attributes(operator, arithmetic, inputs)
    return {"type": operator.node_type, "attributes": attributes, "tensors": [*tensors, (kind, 0, shape)]}
