"""Chooses where a file makes sure that a NaN is kept, which costs an engine time and a fusion.

That is for data that has not been through a layer with weights, such as a depth map with holes, and wherever the model
goes on to test for NaN or to clear it.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from trtconv.graph import edit
from trtconv.graph.kinds import FLOATS, KEEPS_NAN
from trtconv.graph.lowering.nans import EXACT, IN_ENGINES, make_exact, reached
from trtconv.graph.lowering.site import Site
from trtconv.graph.rows.following import PLACE
from trtconv_torch.exporting import places

_TESTS = (torch.ops.aten.isnan, torch.ops.aten.isfinite, torch.ops.aten.nan_to_num, torch.ops.aten.nan_to_num_)


def keep_nans(model: ir.Model, program: torch.export.ExportedProgram) -> None:
    """Rewrites the nodes that any runtime may get wrong, and marks those that only TensorRT does."""
    holed, tested = reached(model, np.isnan), _tested(model, program)
    masked = reached(model, np.isneginf) if any(edit.walk(model, "MaxPool")) else set()
    for node in edit.walk(model, *EXACT):
        inputs, outputs = edit.inputs_of(node), list(node.outputs)
        inputs[0].type = inputs[0].type or _type_of(inputs[0])
        exposed = inputs[1:] if node.op_type in ("Clip", "PRelu") else inputs
        is_tested = node.op_type not in ("Clip", "PRelu") and not tested.isdisjoint(outputs)
        is_masked = node.op_type == "MaxPool" and inputs[0] in masked
        if inputs[0].dtype in FLOATS and (is_tested or is_masked or not holed.isdisjoint(exposed)):
            for old, new in make_exact(node, Site(model, node)).items():
                for known in (holed, masked, tested):
                    known.update([new] if old in known else [])
    tested -= _lost_in_convolutions(model, tested)
    for node in edit.walk(model, *IN_ENGINES):
        exposed = edit.inputs_of(node)[node.op_type == "GridSample" :]
        if not holed.isdisjoint(exposed) or (not tested.isdisjoint(node.outputs) and node.op_type != "GridSample"):
            node.metadata_props.update({KEEPS_NAN: "1"} if node.outputs[0].dtype in (*FLOATS, None) else {})


def _lost_in_convolutions(model: ir.Model, tested: set[ir.Value]) -> set[ir.Value]:
    """TensorRT's convolutions drop a NaN themselves, so no fusion is given up before one or right after it."""
    results = tested & {node.outputs[0] for node in edit.walk(model, "Conv", "ConvTranspose")}
    fused = (x for x in tested if edit.source_of(x, "BatchNormalization", "Clip", "Relu") in results)
    return edit.ancestors(results) | set(fused)


def _type_of(value: ir.Value) -> ir.TypeProtocol | None:
    """PyTorch gives none to the steps inside one operator's translation."""
    while value.type is None and (node := value.producer()) is not None and node.inputs:
        if node.op_type == "Cast":
            return ir.TensorType(ir.DataType(node.attributes["to"].as_int()))
        value = edit.inputs_of(node)[1 if node.op_type in ("CastLike", "Where") else 0]
    return value.type


def _tested(model: ir.Model, program: torch.export.ExportedProgram) -> set[ir.Value]:
    """What the program's own tests read, and not those inside our decompositions."""
    tests = [node for node in program.graph.nodes if getattr(node.target, "overloadpacket", None) in _TESTS]
    lines = {places.of_trace(node.meta.get("stack_trace") or "", "") for node in tests}
    own = (node for node in edit.walk(model, "IsNaN") if replace(node.meta[PLACE], layer="") in lines)
    return edit.ancestors(node.outputs[0] for node in own)
