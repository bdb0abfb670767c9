"""A run of nodes as one session of ONNX Runtime."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from trtconv.errors import Error, import_extra
from trtconv.graph import canonicalize, edit
from trtconv.onnx_files import model_file
from trtconv.runtime.edge_values import PURPOSE, as_in_pytorch


def _onnxruntime() -> ModuleType:
    return import_extra("onnxruntime", "torch", PURPOSE)


@functools.cache
def _operators() -> set[tuple[str, str]]:
    return {(kernel.domain, kernel.op_name) for kernel in _onnxruntime().capi._pybind_state.get_all_opkernel_def()}


def can_run(node: ir.Node) -> bool:
    """Besides standard nodes, ONNX Runtime has its own, and those of `ai.onnx.ml`."""
    return canonicalize.is_standard(node) or (node.domain, node.op_type) in _operators()


class Segment:
    def __init__(self, model: ir.Model, group: list[ir.Node], reads: list[ir.Value], writes: list[ir.Value]) -> None:
        weights = [value for value in reads if value.is_initializer()]
        if sum(value.const_value.nbytes for value in weights if value.const_value) > model_file.LARGEST_INLINE_BYTES:
            weights = []  # They do not fit into a serialised model, so they are fed as inputs.
        self.feeds = [value for value in reads if value not in weights]
        self._place = f"the layers from '{group[0].name}' to '{group[-1].name}'"
        part = ir.GraphView(self.feeds, writes, nodes=group, initializers=weights, name="part")
        self._proto = _serialise(model, as_in_pytorch(model, part))
        # A type that the file does not give, after one of ONNX Runtime's own nodes, shows on the first run.
        self._session = self._load(self._proto) if all(value.type for value in self.feeds) else None
        if self._session is not None:
            self._proto = onnx.ModelProto()

    def _load(self, proto: onnx.ModelProto) -> Any:
        onnxruntime = _onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # A model may have hundreds of segments.
        # Its integer kernels saturate on some CPUs, and quantise biases.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(
                proto.SerializeToString(),
                options,
                providers=["CPUExecutionProvider"],
                disabled_optimizers=["DivMulFusion"],  # It rounds `1 / a * b` otherwise, which can change a size.
            )
        except Exception as error:  # Its exceptions have no common base.
            raise Error(f"ONNX Runtime cannot load {self._place}: {error}") from None

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        if self._session is None:
            proto = onnx.ModelProto.FromString(self._proto.SerializeToString())
            for port, value, array in zip(proto.graph.input, self.feeds, arrays, strict=True):
                if value.type is None:
                    port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            self._session = self._load(proto)
        try:
            return list(self._session.run(None, {value.name: x for value, x in zip(self.feeds, arrays, strict=True)}))
        except Exception as error:
            raise Error(f"ONNX Runtime cannot run {self._place}: {error}") from None


def _serialise(model: ir.Model, view: ir.Graph | ir.GraphView) -> onnx.ModelProto:
    empty = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports))
    proto = ir.to_proto(ir.Model(empty, ir_version=min(model.ir_version, 10)))
    ir.serde.serialize_graph_into(proto.graph, view)  # type: ignore[arg-type]
    _make_whole(proto.graph, view, {value.name for value in model.graph.inputs})
    return proto


def _make_whole(proto: onnx.GraphProto, graph: ir.Graph | ir.GraphView, inputs: set[str | None]) -> None:
    """Brings in the weights from their own file, and leaves of the shapes only what is sure.

    That is the ranks, without which ONNX Runtime misreads a computed shape, the lengths of such shapes, and the static
    sizes of the model's inputs.
    """
    for stored, value in zip(proto.initializer, graph.initializers.values(), strict=True):
        if stored.external_data:
            stored.CopyFrom(ir.to_proto(ir.tensor(np.array(edit.constant(value)), name=value.name)))
    for port in (*proto.input, *proto.output, *proto.value_info):
        tensor = port.type.tensor_type
        is_shape = tensor.elem_type == onnx.TensorProto.INT64 and len(tensor.shape.dim) == 1
        for size in tensor.shape.dim:
            if size.HasField("dim_param") or not (is_shape or port.name in inputs):
                size.Clear()
    for stored_node, node in zip(proto.node, graph, strict=True):
        for attribute in stored_node.attribute:
            if attribute.HasField("g"):
                _make_whole(attribute.g, edit.subgraphs(node)[attribute.name], inputs)
