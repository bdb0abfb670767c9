"""One block of InternImage, whose norms and GELUs TensorRT 8 is slow to compile."""

import time

import pytest
import torch
from torch import nn

from samples import engines
from samples.demo import TOLERANCES, Sample
from trtconv_torch.nn import DCNv3


class Block(nn.Module):
    def __init__(self, channels=32):
        super().__init__()
        self.norm1, self.dcn, self.norm2 = nn.LayerNorm(channels), DCNv3(channels, group=2), nn.LayerNorm(channels)
        self.mlp = nn.Sequential(nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels))
        for layer in (self.dcn.offset, self.dcn.mask, self.dcn.input_proj, self.dcn.output_proj):
            nn.init.normal_(layer.weight, std=0.25)

    def forward(self, x):
        x = x + self.dcn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


@pytest.mark.gpu
def test_its_engine_matches_pytorch(tmp_path):
    sample = Sample("block", Block().eval(), {"x": torch.randn(1, 14, 14, 32)})
    path, start = sample.export(tmp_path), time.monotonic()
    engine = sample.build(path, "fp16")
    seconds, found = time.monotonic() - start, engines.run(engine, sample.inputs)
    print(f"Built in {seconds:.0f} s, with an error of {sample.error(found):.1e}")
    assert sample.error(found) < TOLERANCES["fp16"]
    nn.init.zeros_(sample.model.dcn.offset.weight)
    assert sample.error(found) > 10 * TOLERANCES["fp16"]
