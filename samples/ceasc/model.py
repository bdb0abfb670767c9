"""The head, and its dense twin: the same layers computed at every pixel, with no masks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from samples.demo import Outputs, Sample
from trtconv_torch.nn import CeascTower

LEVELS = ((100, 168), (50, 84), (25, 42), (13, 21), (7, 11))  # Of an image of 800 x 1344.


class Head(nn.Module):
    def __init__(self, channels: int = 512, classes: int = 10) -> None:
        super().__init__()
        self.classes, self.boxes = CeascTower(channels, classes, fill=-5), CeascTower(channels, 4, fill=0.5)

    def forward(self, *levels: Tensor, masks: Outputs | None = None) -> dict[str, Tensor]:
        outputs = {}
        for name, tower in self.named_children():
            for number, features in enumerate(levels, 3):
                given = (
                    None if masks is None else torch.as_tensor(masks[f"{name}_mask{number}"], device=features.device)
                )
                outputs[f"{name}{number}"], outputs[f"{name}_mask{number}"] = tower(features, given)
        return outputs

    def given_the_masks(self, inputs: Outputs, found: Outputs) -> dict[str, Tensor]:
        """A hard mask can flip in FP16, so an engine is held against PyTorch with the masks that it found."""
        return self.forward(*inputs.values(), masks=found)


class DenseHead(nn.Module):
    """It also leaves out the pointwise branch and the norms, so it is a lower bound on a dense head's time."""

    def __init__(self, channels: int = 512, classes: int = 10) -> None:
        super().__init__()
        for name, outputs in (("classes", classes), ("boxes", 4)):
            layers = [layer for _ in range(4) for layer in (nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU())]
            self.add_module(name, nn.Sequential(*layers, nn.Conv2d(channels, outputs, 3, padding=1)))

    def forward(self, *levels: Tensor) -> dict[str, Tensor]:
        return {
            f"{name}{number}": tower(features)
            for name, tower in self.named_children()
            for number, features in enumerate(levels, 3)
        }


def pyramid(channels: int, levels: Sequence[tuple[int, int]]) -> dict[str, Tensor]:
    return {f"p{number}": torch.randn(1, channels, *size) for number, size in enumerate(levels, 3)}


@torch.no_grad()
def sample(channels: int = 512, levels: Sequence[tuple[int, int]] = LEVELS, share: float = 0.1) -> Sample:
    """Each mask's threshold is set so that `share` of the pixels are active."""
    torch.manual_seed(0)
    head, inputs = Head(channels).eval(), pyramid(channels, levels)
    for tower in (head.classes, head.boxes):
        tower.get_parameter("mask.bias").sub_(tower.mask(inputs["p3"]).quantile(1 - share))
        for parameter in (*tower.gammas, *tower.betas):
            parameter.add_(0.2 * torch.randn_like(parameter))
    return Sample("ceasc", head, inputs, expect=head.given_the_masks)


def dense_twin(channels: int = 512, levels: Sequence[tuple[int, int]] = LEVELS) -> Sample:
    torch.manual_seed(0)
    return Sample("ceasc-dense", DenseHead(channels).eval(), pyramid(channels, levels))
