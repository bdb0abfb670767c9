"""The kernel that joins feature maps as tokens, against PyTorch."""

import pytest
import torch

from tests.support.engine_plugins import describe, launch
from tests.support.kernels import DTYPES
from trtconv import Error
from trtconv.operators.arithmetic import MAP_TOKENS


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(("batch", "channels", "count"), [(1, 256, 4), (3, 11, 6), (2, 8, 1)])
def test_maps_in_either_layout(arithmetic, batch, channels, count):
    sizes = [(9, 13), (5, 7), (0, 3), (1, 1), (2, 1), (3, 3)][:count]
    maps = {f"map{i}": torch.randn(batch, channels, *size).to(DTYPES[arithmetic]) for i, size in enumerate(sizes)}
    want = torch.cat([each.flatten(2).transpose(1, 2) for each in maps.values()], 1)
    for channels_last in ((), maps):
        assert launch(MAP_TOKENS, arithmetic, maps, want, channels_last).equal(want)


@pytest.mark.parametrize("shape", [(1, 8, 2, 2), (2, 9, 2, 2), (2, 8, 4)])
def test_maps_that_do_not_fit_are_refused(shape):
    with pytest.raises(Error, match="map1 has shape"):
        describe(MAP_TOKENS, "fp32", {"map0": torch.ones(2, 8, 3, 3), "map1": torch.ones(shape)})
