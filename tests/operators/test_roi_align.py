"""RoiAlign against torchvision."""

import math

import pytest
import torch
import torchvision

from tests.support.kernels import DTYPES, check, every_arithmetic


@every_arithmetic
@pytest.mark.parametrize(("channels", "sampling_ratio", "aligned"), [(13, 0, 1), (16, 0, 0), (8, 2, 1), (3, 3, 0)])
def test_roi_align_is_torchvision_s(channels, sampling_ratio, aligned, arithmetic):
    """Boxes reach beyond the map, and some are inverted, empty or far larger than it."""
    input, images = torch.randn(2, channels, 11, 17).to(DTYPES[arithmetic]), torch.randint(2, (40,), dtype=torch.int32)
    corners = torch.rand(40, 2) * 44 - 10
    boxes = torch.cat([corners, corners + torch.rand(40, 2) * 30 - 2], 1)
    boxes[:2] = torch.tensor([[5, 5, 5, 5], [-200.3, -150.1, 300.7, 90.2]])
    rois = torch.cat([images[:, None], boxes], 1).double()
    want = torchvision.ops.roi_align(input.double(), rois, (3, 2), 0.5, sampling_ratio, bool(aligned))
    images[2], boxes[37:], want[2], want[37:] = 2, math.nan, 0, 0
    arguments = {"input": input, "boxes": boxes, "images": images, "count": torch.tensor([37], dtype=torch.int32)}
    arguments |= {"output_height": 3, "output_width": 2, "sampling_ratio": sampling_ratio, "aligned": aligned}
    check(torch.ops.trtconv.roi_align, arguments | {"spatial_scale": 0.5}, want, arithmetic)
