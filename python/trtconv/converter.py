"""`convert`: any ONNX file to one with our nodes."""

from collections.abc import Collection

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.files import PathLike, check_writable
from trtconv.graph import epilogue, foreign, inference, lowering, modulation, nodes, tidy
from trtconv.graph.model_file import load_model, save_model
from trtconv.graph.precision import check_precision
from trtconv.graph.specialise import specialise


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    precision: str | None = None,
    keep_fp32: Collection[str] = (),
    tensorrt8: bool = False,
) -> None:
    """Rewrites other tools' nodes as ours, and folds their neighbours into them.

    Args:
        precision: Writes the copy that an engine of this precision is built from, for `trtexec`. Without it, the file
            serves every precision.
        keep_fp32: Layers or modules that stay in FP32 at that precision.
        tensorrt8: Also rewrites what TensorRT 8 cannot parse.
    """
    check_writable(destination)
    if keep_fp32 and precision is None:
        raise Error("layers can be kept in FP32 only together with a precision.")
    model = load_converted(source)
    prepare(model, precision, keep_fp32, tensorrt8)
    save_model(model, destination)


def load_converted(path: PathLike) -> ir.Model:
    model = load_model(path)
    rewrite(model)
    return model


def rewrite(model: ir.Model) -> None:
    """Makes the portable form. A model that has a precision already is left as it is."""
    nodes.check_versions(model)
    if nodes.PRECISION_KEY in model.metadata_props:
        return
    tidy.normalise(model)
    foreign.adopt_foreign_nodes(model)
    inference.infer(model)
    tidy.fold_constants(model)
    inference.infer(model)
    modulation.fold_modulation(model)
    epilogue.fold_epilogues(model)
    tidy.finish(model)
    inference.infer(model)


def prepare(model: ir.Model, precision: str | None, keep_fp32: Collection[str] = (), tensorrt8: bool = False) -> None:
    """Turns the portable form into what TensorRT's parser gets."""
    if precision is not None:
        check_precision(precision)
    settled = model.metadata_props.get(nodes.PRECISION_KEY)
    if settled and (keep_fp32 or precision not in (None, settled)):
        raise Error(f"the file was converted for {settled} already. Start from the file that it was made from.")
    if tensorrt8:
        lowering.lower_for_tensorrt8(model)
    if precision is not None and not settled:
        specialise(model, precision, keep_fp32)


def require_portable(model: ir.Model) -> None:
    if settled := model.metadata_props.get(nodes.PRECISION_KEY):
        raise Error(
            f"the file was converted for {settled} engines, and serves nothing else. Use the file that it was made from."
        )
