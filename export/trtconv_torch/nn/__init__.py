"""The operators as layers."""

from trtconv_torch.nn.deformable import DeformConv2d, DeformConv2dPack, DeformConv3d, DeformConv3dPack

__all__ = ["DeformConv2d", "DeformConv2dPack", "DeformConv3d", "DeformConv3dPack"]
