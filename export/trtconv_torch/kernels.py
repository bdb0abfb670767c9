"""Launches our CUDA kernels on PyTorch tensors, through the C interface."""

import functools
from typing import Any

import torch
from torch import Tensor

from trtconv import native
from trtconv.errors import located
from trtconv.operators.packing import Ints
from trtconv.operators.spec import Port, Role
from trtconv.precisions import PRECISIONS
from trtconv_torch.calls import Call, channels_last_format

ONNX_TYPES = {torch.int32: 6} | {
    getattr(torch, precision.dtype): precision.onnx_type for precision in PRECISIONS.values()
}
_ARITHMETICS = {getattr(torch, precision.dtype): name for name, precision in PRECISIONS.items() if name != "tf32"}
_ALIGNMENT = 16


def has_kernel(call: Call) -> bool:
    return call.device.type == "cuda" and call.dtype in ONNX_TYPES and not call.is_open


@functools.lru_cache(maxsize=256)
def _on_device(picks: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(picks, device=device)


class _TorchOps:
    def reshape(self, values: Tensor, shape: Ints) -> Tensor:
        return values.reshape(shape)

    def transpose(self, values: Tensor, order: Ints) -> Tensor:
        return values.permute(order)

    def take(self, values: Tensor, indices: Ints, axis: int) -> Tensor:
        return values.index_select(axis, _on_device(indices, values.device))

    def append_zeros(self, values: Tensor, shape: Ints, axis: int) -> Tensor:
        return torch.cat([values, values.new_zeros(shape)], axis)


def describe(tensor: Tensor) -> native.Tensor:
    layout = native.LINEAR if tensor.is_contiguous() else native.CHANNELS_LAST
    return native.Tensor.of(tensor.data_ptr(), ONNX_TYPES[tensor.dtype], layout, tensor.shape)


@functools.lru_cache(maxsize=1024)
def _layer(node_type: str, attributes: tuple[tuple[str, Any], ...]) -> native.Layer:
    return native.Layer(node_type, dict(attributes))


class Launch:
    """A call with its weights packed and its outputs and workspace allocated. It can be run again and again."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.inputs = [self._arrange(port, tensor) for port, tensor in call.present]
        self.outputs = call.empty_outputs()
        types = {
            port.name: ONNX_TYPES[tensor.dtype] for (port, _), tensor in zip(call.present, self.inputs, strict=True)
        }
        self.attributes = call.operator.plugin_attributes(call.resolved, self._arithmetic(), types)
        with located(call.operator.name):
            self.layer = _layer(call.operator.node_type, tuple(self.attributes.items()))
            self.tensors = (native.Tensor * (len(self.inputs) + len(self.outputs)))(
                *map(describe, self.inputs + self.outputs)
            )
            self.workspace = torch.empty(
                self.layer.workspace_bytes(self.tensors), dtype=torch.uint8, device=call.device
            )

    def _arithmetic(self) -> str:
        if self._call.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "tf32"
        return _ARITHMETICS[self._call.dtype]

    def _arrange(self, port: Port, tensor: Tensor) -> Tensor:
        if port.role == Role.WEIGHTS and self._call.resolved.packing:
            tensor = self._call.resolved.packing.apply(tensor, _TorchOps())
        elif port.role == Role.FLOATS or (port.role == Role.POSITIONS and tensor.dtype != self._call.dtype):
            tensor = tensor.float()
        layout = channels_last_format(tensor.shape) if port.is_map else None
        if layout is None or not tensor.is_contiguous(memory_format=layout):
            tensor = tensor.contiguous()
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor

    def __call__(self, tactic: native.Tactic | None = None) -> list[Tensor]:
        with torch.cuda.device(self._call.device), located(self._call.operator.name):
            self.layer.launch(self.tensors, self.workspace.data_ptr(), torch.cuda.current_stream().cuda_stream, tactic)
        return self.outputs
