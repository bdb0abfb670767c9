"""The operators as layers."""

from trtconv_torch.nn.attention import MultiScaleDeformableAttention
from trtconv_torch.nn.deformable import (
    DCNv3,
    DeformConv2d,
    DeformConv2dPack,
    DeformConv3d,
    DeformConv3dPack,
    DeformSample,
)
from trtconv_torch.nn.masked import CeascTower, MaskedConv2d
from trtconv_torch.nn.points import FlexConv, FlexConvTranspose, FlexPool, Knn
from trtconv_torch.nn.sparse import (
    MinkowskiConvolution,
    MinkowskiConvolutionTranspose,
    SparseAvgPool,
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseMaxPool,
    SparseModule,
    SparseSequential,
    SubMConv2d,
    SubMConv3d,
)

__all__ = [
    "CeascTower",
    "DCNv3",
    "DeformConv2d",
    "DeformConv2dPack",
    "DeformConv3d",
    "DeformConv3dPack",
    "DeformSample",
    "FlexConv",
    "FlexConvTranspose",
    "FlexPool",
    "Knn",
    "MaskedConv2d",
    "MinkowskiConvolution",
    "MinkowskiConvolutionTranspose",
    "MultiScaleDeformableAttention",
    "SparseAvgPool",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
]
