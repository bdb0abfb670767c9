"""A residual block of a causal video decoder such as Wan's, with random weights."""

import torch
from torch import nn
from torch.nn import functional

from samples.demo import Sample


class CausalConv(nn.Conv3d):
    """3x3x3. A frame sees the two before it."""

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__(channels, outputs, 3)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(functional.pad(input, (1, 1, 1, 1, 2, 0)))


class ChannelNorm(nn.Module):
    """The RMS norm of each pixel's channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = channels**0.5
        self.gamma = nn.Parameter(torch.rand(channels, 1, 1, 1) + 0.5)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        normalised: torch.Tensor = functional.normalize(input, dim=1) * self.scale * self.gamma
        return normalised


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(layer for _ in range(2) for layer in (ChannelNorm(channels), nn.SiLU(), CausalConv(channels, channels)))
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.layers(input) + input
        return output


def block(channels: int = 96, size: tuple[int, int, int] = (4, 240, 416)) -> Sample:
    """Wan's last stage has 96 channels, and makes four frames at a time."""
    torch.manual_seed(0)
    return Sample("wan-block", Block(channels).eval(), {"frames": torch.randn(1, channels, *size)})
