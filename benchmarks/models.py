"""The whole models, and which of their engines each suite compares."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision

from benchmarks import indoor, point_transformer, restoration, video_decoder
from samples.ceasc import model as ceasc
from samples.centernet import model as centernet
from samples.centerpoint import model as centerpoint
from samples.demo import Sample
from samples.detr import model as detr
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

    def export(self, folder: Path, check: bool = True) -> Path:
        path = super().export(folder, check)
        model = converter.load_converted(path, "plugin")
        layers = nodes.our_nodes(model, CONV, CONV_TRANSPOSE)
        choices = {
            node.name or "": operator is CONV_TRANSPOSE and node.attributes.get_int("group", 1) > 1
            for node, operator in layers
        }
        pipeline.run(model, pipeline.routing_passes(choices))
        save_model(model, path)
        return path


@dataclasses.dataclass
class StandardNodes(Sample):
    """As `convert --standard` writes it, which needs no plugin."""

    def export(self, folder: Path, check: bool = True) -> Path:
        floats = (path := super().export(folder, check)).rename(path.with_suffix(".plugins.onnx"))
        converter.convert(floats, path, standard=True)
        return path


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(pixel_values=pixel_values).logits
        return logits


def _deformable_detr(kind: type[Sample], name: str) -> Sample:
    sample = detr.sample(layers=2, size=(800, 1216))
    return kind(name, _Logits(sample.model).eval(), sample.inputs)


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
    "deformable-detr": lambda: _deformable_detr(Sample, "deformable-detr"),
    "deformable-detr-standard": lambda: _deformable_detr(StandardNodes, "deformable-detr-standard"),
    "edvr": restoration.edvr,
    "flow-guided": restoration.flow_guided,
    "mednext-plugin": lambda: _routed(medical3d.mednext(), "plugin"),
    "mednext-native": lambda: _on_tensorrt_alone(medical3d.mednext()),
    "dynunet": medical3d.dynunet,
    "dynunet-native": lambda: _routed(medical3d.dynunet(), "native"),
    "wan-block": video_decoder.block,
    "wan-block-native": lambda: _routed(video_decoder.block(), "native"),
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
    "point-transformer": point_transformer.sample,
}
# Their builds time 3D layers both ways, and so need the GPU to themselves.
TIMED = ("dynunet", "r3d18", "wan-block")
# They have few layers of TensorRT's in common with their namesakes, and so need not wait for them.
_UNRELATED = ("mednext-plugin", "ceasc-dense", "deformable-detr", "deformable-detr-standard", "flow-guided")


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
    pytorch: bool = False  # Whether eager PyTorch is the baseline, for a model that TensorRT alone cannot build.

    @property
    def builds(self) -> dict[str, Build]:
        return {role: build for role, build in self._asdict().items() if isinstance(build, Build)}


SUITES = {
    "models": [
        Comparison(Build("deformable-detr"), Build("deformable-detr-standard")),
        Comparison(Build("edvr"), pytorch=True),
        Comparison(Build("flow-guided"), pytorch=True),
        Comparison(Build("minkunet"), pytorch=True),
        Comparison(Build("point-transformer"), pytorch=True),
        Comparison(Build("centerpoint"), pytorch=True),
        Comparison(Build("ceasc"), Build("ceasc-dense")),
        Comparison(Build("dynunet"), Build("dynunet-native")),
        Comparison(Build("wan-block"), Build("wan-block-native")),
    ],
    "engines": [
        Comparison(Build("mednext-plugin"), pytorch=True),
        Comparison(Build("resnet50-dcn"), Build("resnet50-plain")),
        Comparison(Build("centernet"), Build("centernet-plain")),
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
