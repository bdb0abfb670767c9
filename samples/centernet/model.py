"""The model as a user would write it, with torchvision alone."""

import torch
import torchvision
from torch import Tensor, nn

from samples.demo import Sample
from samples.weights import calibrate


class DCNv2(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.offset = nn.Conv2d(inputs, 27, 3, stride, padding=1)
        self.conv = torchvision.ops.DeformConv2d(inputs, outputs, 3, stride, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        first, second, mask = self.offset(x).chunk(3, dim=1)
        return self.conv(x, torch.cat([first, second], dim=1), mask.sigmoid())


class CenterNet(nn.Module):
    """Without `deformable` it is the twin with plain convolutions."""

    def __init__(self, classes: int = 80, deformable: bool = True) -> None:
        super().__init__()
        self.backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
        self.up = nn.Sequential(
            *(
                nn.Sequential(
                    DCNv2(inputs, outputs) if deformable else nn.Conv2d(inputs, outputs, 3, padding=1),
                    nn.BatchNorm2d(outputs),
                    nn.ReLU(),
                    nn.ConvTranspose2d(outputs, outputs, 4, stride=2, padding=1, bias=False),
                    nn.BatchNorm2d(outputs),
                    nn.ReLU(),
                )
                for inputs, outputs in ((512, 256), (256, 128), (128, 64))
            )
        )
        self.heads = nn.ModuleDict(
            {
                name: nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, channels, 1))
                for name, channels in (("heatmap", classes), ("size", 2), ("centre", 2))
            }
        )

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        features = self.up(self.backbone(image))
        return {name: head(features) for name, head in self.heads.items()}


def randomised(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, torchvision.models.resnet.BasicBlock | torchvision.models.resnet.Bottleneck):
            nn.init.constant_(getattr(module, "bn3", module.bn2).weight, 0.1)
    calibrate(
        model, [torch.randn(2, 3, 256, 256)], [module.offset for module in model.modules() if isinstance(module, DCNv2)]
    )
    return model


def sample(deformable: bool = True) -> Sample:
    torch.manual_seed(0)
    name = "centernet" if deformable else "centernet-plain"
    return Sample(name, randomised(CenterNet(deformable=deformable)), {"image": torch.randn(1, 3, 512, 512)})


def make() -> tuple[nn.Module, tuple[Tensor, ...]]:
    """A factory for `trtconv export`."""
    made = sample()
    return made.model, tuple(made.inputs.values())
