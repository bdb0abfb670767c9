"""The plugin for a deformable layer with its own offset convolution. plugins/ops/deform_conv_pack is its twin."""

from collections.abc import Mapping
from typing import Any

DEFORM_CONV_PACK = "TrtconvDeformConvPack"
INPUTS = ("input", "offset_weight", "offset_bias", "weight", "scale", "bias", "residual")


def pack_attributes(deform: Mapping[str, Any], types: Mapping[str, int]) -> dict[str, Any]:
    """From those of the deformable layer's plugin, and the ONNX type of each input that is present."""
    return {**deform, "version": 1, "input_types": tuple(types.get(name, 0) for name in INPUTS)}
