"""Three 3D models that other people wrote, with random weights. They need `pip install monai`."""

import torch
import torchvision
from monai.networks import nets
from monai.networks.nets.mednext import create_mednext
from torch import nn

from samples.demo import Sample
from samples.weights import calibrate


def _sample(name: str, model: nn.Module, *shape: int) -> Sample:
    calibrate(model, [torch.randn(2, *shape[1:])] if name == "r3d18" else [torch.randn(1, shape[1], 16, 16, 32)])
    return Sample(name, model, {"volume": torch.randn(shape)})


def mednext(size: int = 64) -> Sample:
    """MedNeXt-S."""
    torch.manual_seed(0)
    return _sample("mednext", create_mednext("S", in_channels=1, out_channels=3), 1, 1, size, size, size)


def dynunet(size: int = 64) -> Sample:
    torch.manual_seed(0)
    return _sample("dynunet", nets.DynUNet(3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3), 1, 1, size, size, size)


def r3d18(size: int = 112) -> Sample:
    torch.manual_seed(0)
    model = torchvision.models.video.r3d_18()
    for name, parameter in model.named_parameters():
        if name.endswith("conv2.1.weight"):  # The last norm of each residual branch.
            nn.init.constant_(parameter, 0.3)
    return _sample("r3d18", model, 1, 3, 16, size, size)
