"""The whole models, and which of their engines each suite compares."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision

from benchmarks import indoor
from samples.ceasc import model as ceasc
from samples.centernet import model as centernet
from samples.centerpoint import model as centerpoint
from samples.demo import Sample
from samples.flexconv import model as flexconv
from samples.medical3d import model as medical3d
from trtconv import converter
from trtconv.graph import nodes, pipeline
from trtconv.onnx_files.model_file import save_model
from trtconv.operators.volumetric import CONV, CONV_TRANSPOSE


@dataclasses.dataclass
class TensorRtAlone(Sample):
    """Every convolution is TensorRT's, except that it gets our depthwise transposed layers, norms and padded sums.

    TensorRT 8.5 can take minutes over each of the first, and the others would cost it reformats.
    """

    def export(self, folder: Path) -> Path:
        path = super().export(folder)
        model = converter.load_converted(path, "plugin")
        layers = nodes.our_nodes(model, CONV, CONV_TRANSPOSE)
        choices = {
            node.name or "": operator is CONV_TRANSPOSE and node.attributes.get_int("group", 1) > 1
            for node, operator in layers
        }
        pipeline.run(model, pipeline.routing_passes(choices))
        save_model(model, path)
        return path


def _on_tensorrt_alone(sample: Sample) -> Sample:
    return TensorRtAlone(f"{sample.name}-native", sample.model, sample.inputs, build_options=("--conv3d", "keep"))


def _resnet50(deformable: bool) -> Sample:
    """With DCNv2 in its last three stages."""
    torch.manual_seed(0)
    model = torchvision.models.resnet50()
    for block in (*model.layer2, *model.layer3, *model.layer4) if deformable else ():
        block.conv2 = centernet.DCNv2(block.conv2.in_channels, block.conv2.out_channels, block.conv2.stride[0])
    backbone = centernet.randomised(torch.nn.Sequential(*list(model.children())[:-2]))
    return Sample("resnet50-dcn" if deformable else "resnet50-plain", backbone, {"image": torch.randn(1, 3, 800, 1344)})


def _routed(sample: Sample, mode: str) -> Sample:
    return dataclasses.replace(sample, name=f"{sample.name}-{mode}", build_options=("--conv3d", mode))


MODELS: dict[str, Callable[[], Sample]] = {
    "mednext-plugin": lambda: _routed(medical3d.mednext(), "plugin"),
    "mednext-native": lambda: _on_tensorrt_alone(medical3d.mednext()),
    "dynunet": medical3d.dynunet,
    "dynunet-native": lambda: _routed(medical3d.dynunet(), "native"),
    "r3d18": medical3d.r3d18,
    "r3d18-native": lambda: _routed(medical3d.r3d18(), "native"),
    "resnet50-dcn": lambda: _resnet50(True),
    "resnet50-plain": lambda: _resnet50(False),
    "centernet": centernet.sample,
    "centernet-plain": lambda: centernet.sample(deformable=False),
    "ceasc": ceasc.sample,
    "ceasc-dense": ceasc.dense_twin,
    "centerpoint": centerpoint.sample,
    "flexconv": flexconv.sample,
    "minkunet": indoor.minkunet,
}
# Their builds time 3D layers both ways, and so need the GPU to themselves.
TIMED = ("dynunet", "r3d18")
# They have no layer of TensorRT's in common with their namesakes, and so need not wait for them.
_UNRELATED = ("mednext-plugin", "ceasc-dense")


class Build(NamedTuple):
    model: str
    precision: str = "fp16"

    @property
    def family(self) -> str:
        """A family is built in turn and shares its timings, so the layers that it has in common get one tactic."""
        return self.model if self.model in _UNRELATED else self.model.partition("-")[0]


class Comparison(NamedTuple):
    """One row of a suite."""

    ours: Build
    twin: Build | None = None
    fp32: Build | None = None  # With it, FP16 is simulated too.
    int8: Build | None = None  # Calibrated on the sample's input, and simulated too.
    pytorch: bool = False  # Whether PyTorch is a baseline, which suits a model that needs none of our operators.

    @property
    def builds(self) -> dict[str, Build]:
        return {role: build for role, build in self._asdict().items() if isinstance(build, Build)}


SUITES = {
    "engines": [
        Comparison(Build("mednext-plugin"), pytorch=True),
        Comparison(Build("resnet50-dcn"), Build("resnet50-plain")),
        Comparison(Build("centernet"), Build("centernet-plain")),
        Comparison(Build("ceasc"), Build("ceasc-dense")),
        Comparison(Build("centerpoint")),
        Comparison(Build("flexconv")),
    ],
    "precisions": [
        Comparison(Build(model), fp32=Build(model, "fp32"))
        for model in ("mednext-plugin", "centernet", "ceasc", "centerpoint", "flexconv")
    ],
    "int8": [Comparison(Build(model), int8=Build(model, "int8")) for model in ("centernet", "centerpoint")],
    "native_3d": [
        Comparison(Build("mednext-plugin"), Build("mednext-native")),
        Comparison(Build("dynunet"), Build("dynunet-native")),
        Comparison(Build("r3d18"), Build("r3d18-native")),
    ],
}
