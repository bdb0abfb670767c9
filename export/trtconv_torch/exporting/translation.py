"""From a captured program to an ONNX graph whose nodes bear the names of their modules."""

import ast
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes.common import CheckerPass

from trtconv.errors import Error, quoted
from trtconv.graph import canonicalize, edit
from trtconv.graph.kinds import NEEDS_FP32
from trtconv.graph.rows.following import PLACE
from trtconv.operators import OPERATORS
from trtconv.operators.spec import DOMAIN, Operator
from trtconv_torch import markers
from trtconv_torch.exporting import decompositions, fake_quantize, nans, places
from trtconv_torch.exporting.decompositions import checked, direct
from trtconv_torch.exporting.flat import Axes
from trtconv_torch.exporting.places import ROOT
from trtconv_torch.internals import tracing
from trtconv_torch.internals.decomposing import export_onnx
from trtconv_torch.library import split_arguments, torch_op
from trtconv_torch.schemas import register_schemas

OPSET = 20
_FIRST_OPSET_WITH_BF16 = 22


def _translator(operator: Operator) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        inputs, attributes = split_arguments(operator, args, kwargs)
        attributes = operator.node_attributes(attributes)
        return getattr(onnxscript.values.Opset(DOMAIN, 1), operator.node_type)(*inputs, **attributes)

    return translate


def to_onnx(program: torch.export.ExportedProgram, on_sizes: Mapping[Any, Callable[..., Any]]) -> ir.Model:
    """`on_sizes` has the translations of Python's operators on dynamic sizes."""
    register_schemas()
    table = {torch_op(operator): _translator(operator) for operator in OPERATORS} | markers.translations()
    table |= {**fake_quantize.TRANSLATIONS, **direct.TRANSLATIONS, **on_sizes}
    options = {"opset_version": OPSET, "optimize": False, "verbose": False, "custom_translation_table": table}
    exported = export_onnx(program, decompositions.amend, checked.refuse_unchecked, **options)
    model: ir.Model = exported.model
    model.producer_name = "trtconv"
    for node in edit.walk(model):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        module = scopes[-1].removeprefix(ROOT) if scopes and scopes[-1].startswith(ROOT) else ""
        node.name = f"{module}/{node.op_type.removeprefix('Trtconv')}".lstrip("/")
        node.meta[PLACE] = places.of_trace(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""), module)
        node.metadata_props.clear()  # It holds paths and source lines of the user's machine.
        if (traced := tracing.translated_node(node)) and NEEDS_FP32 in traced.meta.get("custom", ()):
            node.metadata_props[NEEDS_FP32] = "1"
        for value in node.outputs:
            value.metadata_props.clear()
    nans.keep_nans(model, program)
    model.graph.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    return model


def require_valid(model: ir.Model) -> None:
    """PyTorch writes a node for any type and shape, also for those that ONNX does not allow it."""
    if any(value.dtype == ir.DataType.BFLOAT16 for node in edit.walk(model) for value in node.outputs):
        canonicalize.raise_opset(model, _FIRST_OPSET_WITH_BF16)
    try:
        CheckerPass(full_check=True)(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).strip().split("\n")[0]
        node = next((node for node in edit.walk(model) if f"node name: {node.name})" in reason), None)
        traced, place = (tracing.translated_node(node), node.meta.get(PLACE, "")) if node else (None, "")
        step = getattr(traced.target, "overloadpacket", "a size") if traced else "the model"
        raise Error(
            f"PyTorch's translation of {step} is not valid ONNX: {reason[:600]}{place}\n"
            "Write that step with other operators or types, in the model or with trtconv_torch.register_layer."
        ) from None


def name_ports(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str], axes: Sequence[Axes]) -> None:
    graph = model.graph
    if repeated := [name for name, count in Counter([*inputs, *outputs]).items() if count > 1]:
        raise Error(f"two inputs or outputs are named {quoted(repeated)}. Give input_names and output_names.")
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.outputs[index] = edit.Emitter(graph)("Identity", value)
            graph.outputs[index].shape = value.shape
    values = [
        *graph.inputs,
        *graph.initializers.values(),
        *(value for node in edit.walk(model) for value in node.outputs),
    ]
    for value in values:
        if value.name in (*inputs, *outputs):
            value.name = f"{value.name}/inner"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    symbols = {
        value.shape[axis]: name
        for value, named in zip(graph.inputs, axes, strict=True)
        if value.shape is not None
        for axis, name in named.items()
    }
    for value in values:
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else symbols.get(size, size) for size in value.shape])
