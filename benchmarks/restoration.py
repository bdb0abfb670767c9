"""Video restoration, with random weights: BasicSR's EDVR, and one block of flow-guided alignment."""

import importlib
import importlib.util
import logging
import sys
import types
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from samples.demo import Sample
from samples.weights import calibrate


def import_basicsr(name: str) -> types.ModuleType:
    """One of BasicSR's modules. Its `__init__` files, which import its whole training stack, are not run."""
    if "basicsr" not in sys.modules:
        spec = importlib.util.find_spec("basicsr")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(
                "this needs `pip install --no-deps --no-build-isolation basicsr==1.4.2`", name="basicsr"
            )
        for package in ("basicsr", "basicsr.archs", "basicsr.utils"):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(Path(spec.origin).parents[1].joinpath(*package.split(".")))]
        vars(sys.modules["basicsr.utils"])["get_root_logger"] = logging.getLogger
    return importlib.import_module(f"basicsr.{name}")


def edvr(size: tuple[int, int] = (180, 320)) -> Sample:
    """EDVR-M, which enlarges the middle one of five frames four times."""
    torch.manual_seed(0)
    model = import_basicsr("archs.edvr_arch").EDVR()
    # With its own initial weights, the output is little more than the enlarged input.
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and not name.endswith(".conv2"):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    offsets = [layer for name, layer in model.named_modules() if name.endswith("conv_offset")]
    calibrate(model, [torch.rand(1, 5, 3, 32, 32)], offsets, sigma=1.0)
    return Sample("edvr", model, {"frames": torch.rand(1, 5, 3, *size)})


class FlowGuided(nn.Module):
    """BasicVSR++'s alignment at its own widths: bounded offsets, with a flow added to each half of them."""

    def __init__(self, groups: int = 16) -> None:
        super().__init__()
        self.embed, self.hidden = nn.Conv2d(3, 128, 3, padding=1), nn.Conv2d(128, 64, 3, padding=1)
        self.offsets = nn.Conv2d(64, 27 * groups, 3, padding=1)
        self.align, self.restore = DeformConv2d(128, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, frame: Tensor, near_flow: Tensor, far_flow: Tensor) -> Tensor:
        features = self.embed(frame)
        *parts, mask = self.offsets(self.hidden(features)).chunk(3, 1)
        halves = (10 * torch.cat(parts, 1).tanh()).chunk(2, 1)
        flows = [flow.flip(1).repeat(1, halves[0].shape[1] // 2, 1, 1) for flow in (near_flow, far_flow)]
        offsets = torch.cat([half + flow for half, flow in zip(halves, flows, strict=True)], 1)
        restored: Tensor = self.restore(self.align(features, offsets, mask.sigmoid()))
        return restored.mean(1)


def flow_guided(size: tuple[int, int] = (180, 320)) -> Sample:
    torch.manual_seed(0)
    model = FlowGuided()
    shapes = {"frame": 3, "near_flow": 2, "far_flow": 2}
    calibrate(model, [torch.randn(1, channels, 16, 16) for channels in shapes.values()], [model.offsets], sigma=0.2)
    return Sample("flow-guided", model, {name: torch.randn(1, channels, *size) for name, channels in shapes.items()})
