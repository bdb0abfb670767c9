"""One encoder layer of DINO, at its size on an image of 800 by 1333."""

import onnx
import pytest
import torch
from torch import nn

from samples import engines
from samples.demo import TOLERANCES, Sample
from trtconv_torch.nn import MultiScaleDeformableAttention

SIZES = [(100, 168), (50, 84), (25, 42), (13, 21)]


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = MultiScaleDeformableAttention(batch_first=True)
        self.norm1, self.norm2 = nn.LayerNorm(256), nn.LayerNorm(256)
        self.mlp = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 256))
        for layer in (self.attention.sampling_offsets, self.attention.attention_weights):
            nn.init.normal_(layer.weight, std=0.06)
        centres = [
            torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in size)).flip(1) for size in SIZES
        ]
        self.register_buffer("centres", torch.cat(centres)[None, :, None])

    def forward(self, x):
        x = self.norm1(self.attention(x, reference_points=self.centres, spatial_shapes=SIZES))
        return self.norm2(x + self.mlp(x))


@pytest.mark.gpu
def test_its_engine_matches_pytorch(tmp_path):
    model = EncoderLayer().eval()
    sample = Sample("encoder", model, {"x": torch.randn(1, model.centres.shape[1], 256)})
    path = sample.export(tmp_path)
    assert sum(node.op_type == "TrtconvDeformAttention" for node in onnx.load(path).graph.node) == 1
    engine = sample.build(path, "fp16")
    found = engines.run(engine, sample.inputs)
    print(f"Error {sample.error(found):.1e}, in {engines.milliseconds(engine, sample.inputs):.3f} ms")
    assert sample.error(found) < TOLERANCES["fp16"]
    nn.init.zeros_(model.attention.sampling_offsets.weight)
    assert sample.error(found) > 10 * TOLERANCES["fp16"]
