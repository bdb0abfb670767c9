"""The nodes of other tools that we take over. They go by type alone, since each tool has used several domains."""

from collections.abc import Callable

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing import masking
from trtconv.graph.importing import attention, axes, foreign_deform

REWRITES: dict[str, Callable[[ir.Node], None]] = {
    "DeformConv": foreign_deform.from_standard,
    "MMCVDeformConv2d": foreign_deform.from_mmcv_v1,
    "MMCVModulatedDeformConv2d": foreign_deform.from_mmcv_v2,
    "ModulatedDeformConv2d": foreign_deform.from_nvidia,
    "TRTDCNv3": foreign_deform.from_dcnv3,
    "DCNv4_Plugin": foreign_deform.from_dcnv4,
    "MMCVMaskedConv2d": masking.from_mmcv,
}
_ATTENTION = "MMCVMultiScaleDeformableAttention"


def adopt_foreign_nodes(model: ir.Model) -> None:
    found = {node.op_type for node in edit.walk(model)} & {*REWRITES, _ATTENTION}
    if found:
        axes.derive_shapes(model)
    _rewrite(model, REWRITES)
    if _ATTENTION in found:
        canonicalize.raise_opset(model, attention.OPSET)
        axes.derive_shapes(model)  # Its inputs may come from the nodes above.
        _rewrite(model, {_ATTENTION: attention.from_mmdeploy})


def _rewrite(model: ir.Model, rewrites: dict[str, Callable[[ir.Node], None]]) -> None:
    for node in edit.walk(model):
        if node.op_type in rewrites:
            with nodes.at_layer(node):
                if len(node.outputs) != 1:
                    raise Error(f"it has {len(node.outputs)} outputs instead of 1.")
                rewrites[node.op_type](node)
