"""Three 3D models that other people wrote, with random weights. They need `pip install monai`."""

import dataclasses
from pathlib import Path

import torch
import torchvision
from monai.networks import nets
from monai.networks.nets.mednext import create_mednext
from torch import nn

from samples.demo import Sample
from samples.weights import calibrate
from trtconv import converter
from trtconv.graph import nodes
from trtconv.graph.model_file import save_model
from trtconv.operators.volumetric import CONV, CONV_TRANSPOSE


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


@dataclasses.dataclass
class TensorRtAlone(Sample):
    """Every convolution is TensorRT's, except that it gets our depthwise transposed layers, norms and padded sums.

    TensorRT 8.5 can take minutes over each of the first, and the others would cost it reformats.
    """

    def export(self, folder: Path) -> Path:
        path = super().export(folder)
        model = converter.load_converted(path, "plugin")
        layers = nodes.our_nodes(model, CONV, CONV_TRANSPOSE)
        converter.route_volumes(
            model,
            {
                node.name or "": operator is CONV_TRANSPOSE and node.attributes.get_int("group", 1) > 1
                for node, operator in layers
            },
        )
        save_model(model, path)
        return path


def on_tensorrt_alone(sample: Sample) -> Sample:
    return TensorRtAlone(f"{sample.name}-native", sample.model, sample.inputs, build_options=("--conv3d", "keep"))
