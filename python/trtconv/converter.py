"""`convert`: any ONNX file to one with our nodes."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.files import PathLike, check_writable
from trtconv.graph import canonicalize, inference, nodes, sparse_counts
from trtconv.graph.fusing import conv3d_routing, epilogue, masking, modulation, padding
from trtconv.graph.importing import axes, cutting, foreign
from trtconv.graph.lowering import to_standard
from trtconv.graph.model_file import load_model, save_model
from trtconv.graph.precision.rules import check_precision
from trtconv.graph.precision.specialise import specialise


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    precision: str | None = None,
    keep_fp32: Collection[str] = (),
    conv3d: str = "auto",
    capacity: int | None = None,
    outputs: Sequence[str] = (),
    standard: bool = False,
    tensorrt8: bool = False,
) -> None:
    """Rewrites other tools' nodes as ours, and folds their neighbours into them.

    Args:
        precision: Writes the copy that an engine of this precision is built from, for `trtexec`. Without it, the file
            serves every precision.
        keep_fp32: Layers or modules that stay in FP32 at that precision.
        conv3d: Which 3D convolutions are plugins: "auto" by a rule from their shapes, "plugin", "native" or "keep".
        capacity: The rows that a strided sparse layer has room for. The default is twice the network's input.
        outputs: Tensors or layers at which to end the graph.
        standard: Goes the other way, and writes our nodes as standard ONNX.
        tensorrt8: Also rewrites what TensorRT 8 cannot parse.
    """
    check_writable(destination)
    conv3d_routing.check_mode(conv3d)
    if keep_fp32 and precision is None:
        raise Error("layers can be kept in FP32 only together with a precision.")
    if standard and (precision or tensorrt8):
        raise Error("a standard file is for other runtimes, so it takes no precision and is not for TensorRT 8.")
    model = load_model(source)
    if outputs:
        require_portable(model)
        canonicalize.normalise(model)
        cutting.cut_at(model, [outputs] if isinstance(outputs, str) else outputs)
    rewrite(model, "keep" if standard else conv3d, capacity)
    if standard:
        _make_standard(model)
    prepare(model, precision, keep_fp32, tensorrt8)
    save_model(model, destination)


def load_converted(path: PathLike, conv3d: str = "keep", capacity: int | None = None) -> ir.Model:
    conv3d_routing.check_mode(conv3d)
    model = load_model(path)
    rewrite(model, conv3d, capacity)
    return model


def rewrite(model: ir.Model, conv3d: conv3d_routing.Choice, capacity: int | None = None) -> None:
    """Makes the portable form. A model that has a precision already is left as it is."""
    nodes.check_versions(model)
    if nodes.PRECISION_KEY in model.metadata_props:
        if capacity is not None or conv3d in ("plugin", "native"):
            require_portable(model)
        return
    canonicalize.normalise(model)
    axes.name_dynamic_axes(model)
    axes.drop_stale_shapes(model)
    inference.infer(model, check=False)
    if foreign.adopt_foreign_nodes(model):
        axes.drop_stale_shapes(model)  # Inference sees further now.
    if capacity is not None:
        sparse_counts.set_capacity(model, capacity)
    inference.infer(model, check=False)
    canonicalize.fold_constants(model)
    canonicalize.drop_zero_biases(model)
    inference.infer(model)
    masking.adopt_masked_convolutions(model)
    canonicalize.merge_duplicates(model)
    modulation.fold_modulation(model)
    route_volumes(model, conv3d)
    sparse_counts.expose_counts(model)
    canonicalize.finish(model)


def route_volumes(model: ir.Model, conv3d: conv3d_routing.Choice) -> None:
    conv3d_routing.route_layers(model, conv3d)
    padding.add_before_padding(model)
    inference.infer(model)
    epilogue.fold_epilogues(model)
    canonicalize.finish(model)


def _make_standard(model: ir.Model) -> None:
    require_portable(model)
    canonicalize.raise_opset(model, to_standard.OPSET)
    inference.infer(model)
    to_standard.expand_all(model)
    canonicalize.finish(model)
    inference.infer(model)


def prepare(model: ir.Model, precision: str | None, keep_fp32: Collection[str] = (), tensorrt8: bool = False) -> None:
    """Turns the portable form into what TensorRT's parser gets."""
    if precision is not None:
        check_precision(precision)
    settled = model.metadata_props.get(nodes.PRECISION_KEY)
    if settled and (keep_fp32 or precision not in (None, settled)):
        raise Error(f"the file was converted for {settled} already. Start from the file that it was made from.")
    if tensorrt8:
        tensorrt8.lower_for_tensorrt8(model)
    if precision is not None and not settled:
        specialise(model, precision, keep_fp32)


def require_portable(model: ir.Model) -> None:
    if settled := model.metadata_props.get(nodes.PRECISION_KEY):
        raise Error(f"the file was converted for {settled} engines, and serves nothing else. Use the original.")
