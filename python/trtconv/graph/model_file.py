"""ONNX files: reading them with clear refusals, and writing them whole or not at all."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtconv.errors import Error
from trtconv.files import PathLike, read_bytes, replacing

# A protobuf message holds at most 2 GiB. Weights beyond this go into a file beside the model.
LARGEST_INLINE_BYTES = 2**31 - 2**27


def load_model(path: PathLike) -> ir.Model:
    _refuse_other_formats(path)
    try:
        proto = onnx.ModelProto.FromString(read_bytes(path))
        if not proto.HasField("graph") or not proto.opset_import or not proto.graph.output:
            raise DecodeError
        model = ir.serde.deserialize_model(proto)
    except (DecodeError, ir.serde.SerdeError):
        raise Error(f"{path} is not a whole ONNX model. It may be cut short, or a file of another kind.") from None
    folder = Path(path).absolute().parent
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _check_external(tensor, folder, path)
            tensor.base_dir = folder
        elif isinstance(tensor, ir.serde.TensorProtoTensor) and 0 < len(tensor.raw.raw_data) != tensor.nbytes:
            raise Error(f"{path} is damaged: the data of '{tensor.name}' does not fit its shape {tensor.shape}.")
    return model


def _refuse_other_formats(path: PathLike) -> None:
    start = read_bytes(path, 16)
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")) or start[8:10] == b'{"':
        raise Error(f"{path} is a checkpoint or an archive, not an ONNX model. Make one with `trtconv export`.")
    if start[1:4] == b"trt":
        raise Error(f"{path} is a TensorRT engine, not an ONNX model.")
    if Path(path).stat().st_size >= 2**31:
        raise Error(f"{path} is larger than an ONNX file can be (2 GiB). Larger models keep their weights beside it.")


def _tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    graphs = [*model.graphs(), *(graph for function in model.functions.values() for graph in function.subgraphs())]
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values() if value.const_value]
    for owned in (model.graph.all_nodes(), *(function.all_nodes() for function in model.functions.values())):
        for node in owned:
            for attribute in node.attributes.values():
                if attribute.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS) and not attribute.is_ref():
                    tensors += attribute.value if attribute.type == ir.AttributeType.TENSORS else [attribute.value]
    return tensors


def _check_external(tensor: ir.ExternalTensor, folder: Path, path: PathLike) -> None:
    data = folder / tensor.location
    if not data.resolve().is_relative_to(folder.resolve()):
        raise Error(f"{path} keeps weights in '{tensor.location}', outside its own folder. Such files are never read.")
    if not data.is_file():
        raise Error(f"{path} keeps its weights in '{tensor.location}', which is missing. Copy it beside the model.")
    if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise Error(f"{data}, which holds the weights of {path}, is cut short.")


def save_model(model: ir.Model, path: PathLike) -> None:
    with replacing(path) as draft:
        write_model(model, draft)


def write_model(model: ir.Model, path: Path) -> None:
    """Writes straight to `path`, and to `path`.data if the weights are too large for one file."""
    if sum(tensor.nbytes for tensor in _tensors(model)) > LARGEST_INLINE_BYTES:
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    else:
        ir.external_data.load_to_model(model)
        path.write_bytes(ir.to_proto(model).SerializeToString())
