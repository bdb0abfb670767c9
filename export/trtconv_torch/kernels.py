"""Launches our CUDA kernels on PyTorch tensors, through the C interface."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from trtconv import native
from trtconv.errors import Error, located
from trtconv.operators import sparse
from trtconv.operators.packing import Ints, Packing
from trtconv.operators.spec import Operator, Port, Role
from trtconv.precisions import PRECISIONS
from trtconv_torch.calls import Call, channels_last_format
from trtconv_torch.internals.dispatch import exchange_device, fp32_precision, raw_stream, restore_device

ONNX_TYPES = {torch.int32: 6} | {
    getattr(torch, precision.dtype): precision.onnx_type for precision in PRECISIONS.values()
}
_ARITHMETICS = {getattr(torch, precision.dtype): name for name, precision in PRECISIONS.items() if name != "tf32"}
_ALIGNMENT = 16
_MOST_PLANS = 4096
_OF_ROWS = frozenset(
    (
        sparse.SPARSE_SITES,
        sparse.SPARSE_MAP,
        sparse.SPARSE_ORDER,
        sparse.SPARSE_CONV,
        sparse.SPARSE_POOL,
        sparse.TO_DENSE,
        sparse.SELECT_ROWS,
        sparse.UNIQUE_ROWS,
        sparse.SCATTER_ROWS,
        sparse.VOXELIZE,
    )
)


def has_kernel(call: Call) -> bool:
    return call.device.type == "cuda" and call.dtype in ONNX_TYPES and not call.is_open


@functools.lru_cache(maxsize=256)
def on_device(picks: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(picks, device=device)


class _TorchOps:
    def reshape(self, values: Tensor, shape: Ints) -> Tensor:
        return values.reshape(shape)

    def transpose(self, values: Tensor, order: Ints) -> Tensor:
        return values.permute(order)

    def take(self, values: Tensor, indices: Ints, axis: int) -> Tensor:
        return values.index_select(axis, on_device(indices, values.device))

    def append_zeros(self, values: Tensor, shape: Ints, axis: int) -> Tensor:
        return torch.cat([values, values.new_zeros(shape)], axis)


def describe(tensor: Tensor) -> native.Tensor:
    layout = native.LINEAR if tensor.is_contiguous() else native.CHANNELS_LAST
    return native.Tensor.of(tensor.data_ptr(), ONNX_TYPES[tensor.dtype], layout, tensor.shape)


@functools.lru_cache(maxsize=1024)
def _layer(node_type: str, attributes: tuple[tuple[str, Any], ...]) -> native.Layer:
    return native.Layer(node_type, dict(attributes))


def _arranged(port: Port, tensor: Tensor, packing: Packing | None, dtype: torch.dtype) -> Tensor:
    if port.role == Role.WEIGHTS and packing:
        tensor = packing.apply(tensor, _TorchOps())
    elif port.role == Role.FLOATS or (port.role == Role.POSITIONS and tensor.dtype != dtype):
        tensor = tensor.float()
    layout = channels_last_format(tensor.shape) if port.is_map else None
    if layout is None or not tensor.is_contiguous(memory_format=layout):
        tensor = tensor.contiguous()
    return aligned(tensor)


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


class Launch:
    """A call with its weights packed and its outputs and workspace allocated. It can be run again and again."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.inputs = [_arranged(port, tensor, call.resolved.packing, call.dtype) for port, tensor in call.present]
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

    def __call__(self, tactic: native.Tactic | None = None) -> list[Tensor]:
        with torch.cuda.device(self._call.device), located(self._call.operator.name):
            self.layer.launch(self.tensors, self.workspace.data_ptr(), torch.cuda.current_stream().cuda_stream, tactic)
        return self.outputs


def _arranging(port: Port, tensor: Tensor, call: Call) -> Callable[[Tensor], Tensor]:
    """For tensors like this one. Most weights are packed by one strided copy."""
    packing = call.resolved.packing
    if port.role == Role.WEIGHTS and packing and packing.is_one_copy and tensor.is_contiguous():
        moved = tensor.view(packing.view).permute(packing.order)
        shape, strides = tuple(moved.shape), moved.stride()
        return lambda weight: aligned(weight.as_strided(shape, strides).contiguous())
    return functools.partial(_arranged, port, packing=packing, dtype=call.dtype)


class Plan:
    """What a launch worked out, for later calls of its signature. It holds no tensor, so weights are packed anew."""

    def __init__(self, launch: Launch) -> None:
        call = launch._call
        self._layer, self._tensors, self._device = launch.layer, launch.tensors, call.device
        self.attributes, self._workspace_bytes = call.resolved.attributes, len(launch.workspace)
        present = [index for index, tensor in enumerate(call.inputs) if tensor is not None]
        self._inputs = [
            (index, aligned if arranged is given else _arranging(port, given, call))
            for index, (port, given), arranged in zip(present, call.present, launch.inputs, strict=True)
        ]
        self._outputs = [(output.shape, output.stride(), output.dtype) for output in launch.outputs]

    def __call__(self, given: Sequence[Any]) -> list[Tensor]:
        device = self._device
        inputs = [arrange(given[index]) for index, arrange in self._inputs]
        tensors = type(self._tensors).from_buffer_copy(self._tensors)  # Other threads use the plan too.
        outputs, workspace_bytes = self._allocate(inputs, tensors)
        for description, tensor in zip(tensors, inputs + outputs, strict=True):
            description.data = tensor.data_ptr()
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
        before = exchange_device(device.index)
        try:
            self._layer.launch(tensors, workspace.data_ptr(), raw_stream(device.index))
        finally:
            restore_device(before)
        return outputs

    def _allocate(self, inputs: list[Tensor], tensors: Any) -> tuple[list[Tensor], int]:
        """The outputs, and the size of the workspace."""
        device = self._device
        outputs = [torch.empty_strided(size, steps, dtype=dtype, device=device) for size, steps, dtype in self._outputs]
        return outputs, self._workspace_bytes


class RowPlan(Plan):
    """For any number of rows, which changes with every cloud. The library checks the shapes, and gives the outputs'."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._resized = [place for place, (port, _) in enumerate(launch._call.present) if port.role != Role.WEIGHTS]

    def _allocate(self, inputs: list[Tensor], tensors: Any) -> tuple[list[Tensor], int]:
        for place in self._resized:
            shape = inputs[place].shape
            tensors[place].shape[: len(shape)] = shape
        self._layer.describe_outputs(tensors)
        outputs = [
            torch.empty(output.shape[: output.rank], dtype=dtype, device=self._device)
            for output, (*_, dtype) in zip(tensors[len(inputs) :], self._outputs, strict=True)
        ]
        return outputs, self._layer.workspace_bytes(tensors)


plans: dict[tuple[Any, ...], Plan] = {}


def signature_of(operator: Operator, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    if operator in _OF_ROWS:
        layouts = [
            None if x is None else (x.shape, x.stride()) if port.role == Role.WEIGHTS else (x.dim(), x.is_contiguous())
            for port, x in zip(operator.inputs, inputs, strict=False)
        ]
    else:
        layouts = [None if x is None else (x.shape, x.stride()) for x in inputs]
    return (
        operator.name,
        fp32_precision("cuda", "matmul"),
        *layouts,
        *[(x.dtype, x.get_device()) for x in inputs if x is not None],
        *[(name, *value) if type(value) is list else (name, value) for name, value in attributes.items()],
    )


def run(operator: Operator, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> list[Tensor]:
    """On the kernel if there is one for these tensors, and else on the reference."""
    signature = signature_of(operator, inputs, attributes)
    if plan := plans.get(signature):
        try:
            return plan(inputs)
        except Error:
            Call(operator, inputs, attributes)  # It names a wrong shape as a first call would.
            raise
    call = Call(operator, inputs, attributes)
    if not has_kernel(call):
        return call.run_reference()
    launch = Launch(call)
    outputs = launch()
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[signature] = (RowPlan if operator in _OF_ROWS else Plan)(launch)
    return outputs


def launched_by(launch: Any) -> Any:
    """For tests and benchmarks: inside, each call goes through `launch` in the place of `Launch`."""
    return mock.patch.multiple(__name__, Launch=launch, Plan=lambda _: None, RowPlan=lambda _: None, plans={})
