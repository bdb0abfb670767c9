"""The nodes of other tools that we take over. They go by type alone, since each tool has used several domains."""

from collections.abc import Callable

import onnx_ir as ir

from trtconv.graph import attention, edit, foreign_deform, masking, nodes, tidy

REWRITES: dict[str, Callable[[ir.Node], None]] = {
    "DeformConv": foreign_deform.from_standard,
    "MMCVDeformConv2d": foreign_deform.from_mmcv_v1,
    "MMCVModulatedDeformConv2d": foreign_deform.from_mmcv_v2,
    "ModulatedDeformConv2d": foreign_deform.from_nvidia,
    "TRTDCNv3": foreign_deform.from_dcnv3,
    "DCNv4_Plugin": foreign_deform.from_dcnv4,
    "MMCVMaskedConv2d": masking.from_mmcv,
    "MMCVMultiScaleDeformableAttention": attention.from_mmdeploy,
}


def adopt_foreign_nodes(model: ir.Model) -> None:
    if any(REWRITES.get(node.op_type) is attention.from_mmdeploy for node in edit.walk(model)):
        tidy.raise_opset(model, attention.OPSET)
    for node in edit.walk(model):
        if node.op_type in REWRITES:
            with nodes.at_layer(node):
                REWRITES[node.op_type](node)
