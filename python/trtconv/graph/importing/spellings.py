"""How other tools spell their nodes. They go by type alone, since each tool has used several domains."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DeformSpelling:
    """A 2D deformable convolution with `stride`, `padding` and `dilation`, each a number or a pair (H, W)."""

    inputs: tuple[
        str, ...
    ]  # "offset_and_mask" holds the offsets and then the mask's logits. A last "bias" is optional.
    implied: Mapping[str, Any] = field(default_factory=dict)  # What the node means where it lacks an attribute.
    larger_offsets: bool = False  # Its kernel reads the start of an image's offsets and mask, whatever their size.
    reads_width_first: bool = False
    name: str = ""  # The attribute `name` that it must have, where one type serves many plugins.


_V1 = ("input", "offset", "weight")
_V2 = ("input", "offset", "mask", "weight", "bias")
_JOINT = ("input", "offset_and_mask", "weight", "bias")
_UNGROUPED = {"groups": 1}
_FIXED_WINDOW = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1, "deform_groups": 1}

# Each attribute's other names.
ALIASES = {"groups": ("group",), "deform_groups": ("deformable_group", "deformable_groups")}

# Where a type has two spellings, the number of inputs tells them apart.
DEFORM_CONVOLUTIONS: list[tuple[str, DeformSpelling]] = [
    ("MMCVDeformConv2d", DeformSpelling(_V1)),  # mmcv, mmdeploy
    ("MMCVModulatedDeformConv2d", DeformSpelling(_V2, larger_offsets=True)),  # mmcv, mmdeploy
    ("ModulatedDeformConv2d", DeformSpelling(_V2, reads_width_first=True)),  # NVIDIA/TensorRT
    ("ModulatedDeformableConv2dTRT", DeformSpelling(_V2)),  # DerryHub/BEVFormer_tensorrt
    ("ModulatedDeformableConv2dTRT2", DeformSpelling(_V2)),
    ("DCNv2", DeformSpelling(_V2, _UNGROUPED)),  # CaoWGG/TensorRT-CenterNet
    ("DCN", DeformSpelling(_V2, _UNGROUPED)),  # JosephChenHub/CenterNet-TensorRT
    ("DCNv2_2", DeformSpelling(_V2, _UNGROUPED)),  # lbin/DCNv2
    ("Plugin", DeformSpelling(_JOINT, _FIXED_WINDOW, name="DCNv2")),  # dlunion/tensorRTIntegrate
    ("DCNv2_TRT", DeformSpelling(_JOINT, _UNGROUPED)),  # eweill-nv/dcnv2_trt
    ("DCNv2_TRT", DeformSpelling(_V2, _UNGROUPED)),  # Its forks.
]


@dataclass(frozen=True)
class SamplerSpelling:
    """PyTorch's `grid_sample`, with its integers `interpolation_mode`, `padding_mode` and `align_corners`."""

    axes: int | None = None  # Spatial ones, where the type settles that.
    channels_first: bool = False  # The grid is [N, 2, H, W].
    extent: float = 1.0  # The grid's value at the edge of the input.
    mode: str = "interpolation_mode"  # That attribute's name.


GRID_SAMPLERS = {
    "grid_sampler": SamplerSpelling(),  # mmcv, mmdeploy
    "GridSampler2DTRT": SamplerSpelling(2, channels_first=True, extent=10.0),  # DerryHub/BEVFormer_tensorrt
    "GridSampler2DTRT2": SamplerSpelling(2, channels_first=True, extent=10.0),
    "GridSampler3DTRT": SamplerSpelling(3, channels_first=True, extent=10.0),
    "GridSampler3DTRT2": SamplerSpelling(3, channels_first=True, extent=10.0),
    "GridSamplePlugin": SamplerSpelling(3, channels_first=True, extent=10.0, mode="mode"),  # NVIDIA/DL4AGX
}


@dataclass(frozen=True)
class AttentionSpelling:
    """Multi-scale deformable attention. With a `reference`, it takes offsets in pixels and logits."""

    inputs: tuple[str, ...]
    heads_apart: bool = True  # The output is [B, Q, M, D], and not [B, Q, M * D].


_LOCATED = ("value", "spatial_shapes", "level_start_index", "locations", "weights")
_OF_BEVFORMER = [
    AttentionSpelling(("value", "spatial_shapes", "reference", "locations", "weights")),
    AttentionSpelling(("value", "spatial_shapes", "locations", "weights")),
]

ATTENTIONS: list[tuple[str, AttentionSpelling]] = [
    ("MMCVMultiScaleDeformableAttention", AttentionSpelling(_LOCATED, heads_apart=False)),  # mmdeploy
    ("MultiScaleDeformableAttentionPlugin", AttentionSpelling(_LOCATED, heads_apart=False)),  # NVIDIA/DL4AGX
    ("MSDAPlugin", AttentionSpelling(_LOCATED)),  # NVIDIA/DL4AGX, for UniAD
    ("MultiscaleDeformableAttnPlugin_TRT", AttentionSpelling(_LOCATED)),  # NVIDIA/TensorRT
    *(("MultiScaleDeformableAttnTRT", each) for each in _OF_BEVFORMER),  # DerryHub/BEVFormer_tensorrt
    *(("MultiScaleDeformableAttnTRT2", each) for each in _OF_BEVFORMER),
]
