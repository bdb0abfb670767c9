"""`convert`: any ONNX file to one with our nodes."""

import warnings
from collections.abc import Collection, Sequence

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.files import PathLike, check_distinct, check_writable, same_file
from trtconv.graph import canonicalize, inference, nodes, pipeline
from trtconv.graph.fusing import conv3d_routing
from trtconv.graph.importing import cutting
from trtconv.graph.int8 import arranging, pairs
from trtconv.graph.lowering import to_standard
from trtconv.graph.lowering.prepare import prepare as prepare
from trtconv.graph.model_file import load_model, save_model
from trtconv.graph.precision.rules import named_nodes
from trtconv.graph.rows import capacities
from trtconv.precisions import INT8


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    precision: str | None = None,
    keep_fp32: Collection[str] = (),
    keep_float: Collection[str] = (),
    conv3d: str = "auto",
    capacity: capacities.Capacity | None = None,
    outputs: Sequence[str] = (),
    standard: bool = False,
    tensorrt8: bool = False,
) -> None:
    """Rewrites other tools' nodes as ours, and folds their neighbours into them.

    Args:
        precision: Writes the copy that an engine of this precision is built from, for `trtexec`. Without it, the file
            serves every precision.
        keep_fp32: Layers or modules that stay in FP32 at that precision.
        keep_float: Quantised layers or modules that run in FP16 instead of INT8.
        conv3d: Which 3D convolutions are plugins: "auto" by a rule from their shapes, "plugin", "native" or "keep".
        capacity: The most rows that each strided sparse layer may give, or a dict of them by layer or module. The
            default is what the largest input can make, within a limit on memory. See `measure_capacity`.
        outputs: Tensors or layers at which to end the graph.
        standard: Goes the other way, and writes our nodes as standard ONNX.
        tensorrt8: Also rewrites what TensorRT 8 cannot parse.
    """
    convert_model(source, destination, precision, keep_fp32, conv3d, capacity, outputs, standard, tensorrt8, keep_float)


def convert_model(
    source: PathLike,
    destination: PathLike,
    precision: str | None,
    keep_fp32: Collection[str],
    conv3d: str,
    capacity: capacities.Capacity | None,
    outputs: Sequence[str],
    standard: bool,
    tensorrt8: bool,
    keep_float: Collection[str],
) -> ir.Model:
    """`convert`, which also gives the model that it wrote."""
    check_writable(destination)
    conv3d_routing.check_mode(conv3d)
    if keep_fp32 and precision is None:
        raise Error("layers can be kept in FP32 only together with a precision.")
    if standard and (precision or tensorrt8):
        raise Error("a standard file is for other runtimes, so it takes no precision and is not for TensorRT 8.")
    in_place = same_file(source, destination)
    if not in_place:
        check_distinct(source, destination)
    model = load_model(source)
    was_portable = nodes.PRECISION_KEY not in model.metadata_props
    if outputs:
        require_portable(model)
        canonicalize.normalise(model, keep_unused=True)
        cutting.cut_at(model, [outputs] if isinstance(outputs, str) else outputs)
    rewrite(model, "keep" if standard else conv3d, capacity)
    choose_int8_layers(model, precision, keep_fp32, keep_float)
    if standard:
        _make_standard(model)
    prepare(model, precision, keep_fp32, tensorrt8)
    losses = {
        f"serves only {precision} engines": precision and was_portable,
        "has fewer Q/DQ pairs": keep_float,
        "lacks the layers after the chosen outputs": outputs,
        "has standard nodes in place of trtconv's": standard,
        "has its newer nodes written out for TensorRT 8": tensorrt8,
    }
    if in_place and (lost := [loss for loss, applies in losses.items() if applies]):
        message = f"{source} is replaced by a file that {' and '.join(lost)}. The original cannot be had back from it."
        warnings.warn(message, stacklevel=3)
    save_model(model, destination)
    return model


def load_converted(path: PathLike, conv3d: str = "keep", capacity: capacities.Capacity | None = None) -> ir.Model:
    conv3d_routing.check_mode(conv3d)
    model = load_model(path)
    rewrite(model, conv3d, capacity)
    return model


def rewrite(model: ir.Model, conv3d: conv3d_routing.Choice, capacity: capacities.Capacity | None = None) -> None:
    """Makes the portable form. A model that has a precision already is left as it is."""
    nodes.check_versions(model)
    if nodes.PRECISION_KEY in model.metadata_props:
        if capacity is not None or conv3d in ("plugin", "native"):
            require_portable(model)
        return
    pipeline.run(model, pipeline.portable_passes(conv3d, capacity))


def choose_int8_layers(
    model: ir.Model, precision: str | None, keep_fp32: Collection[str], keep_float: Collection[str]
) -> None:
    """Checks the pairs of a file that is to be built in INT8, and removes those of the layers that stay in floats."""
    if keep_float:
        require_portable(model)
        if precision != INT8:
            raise Error("layers can be kept in floats only together with the precision int8.")
    if precision == INT8 and nodes.PRECISION_KEY not in model.metadata_props:
        arranging.require_pairs(model)
        pairs.remove_before(named_nodes(model, keep_fp32) | named_nodes(model, keep_float))


def route_volumes(model: ir.Model, conv3d: conv3d_routing.Choice) -> None:
    pipeline.run(model, pipeline.routing_passes(conv3d))


def _make_standard(model: ir.Model) -> None:
    require_portable(model)
    canonicalize.raise_opset(model, to_standard.OPSET)
    inference.infer(model)
    to_standard.expand_all(model)
    canonicalize.finish(model)
    inference.infer(model)


def require_portable(model: ir.Model) -> None:
    if settled := model.metadata_props.get(nodes.PRECISION_KEY):
        raise Error(f"the file was converted for {settled} engines, and serves nothing else. Use the original.")
