import pytest
import torch
from monai.networks.nets import SwinUNETR

from tests.support import zoo


@pytest.mark.slow
def test_swin_unetr_with_a_dynamic_batch(tmp_path):
    model, path, size = (
        SwinUNETR(1, 3, feature_size=12, depths=(2, 1, 1, 1)).eval(),
        tmp_path / "model.onnx",
        (32, 32, 64),
    )
    zoo.check(model, (torch.randn(1, 1, *size),), (torch.randn(3, 1, *size),), path, [0])
    assert zoo.builds(path, *((batch, 1, *size) for batch in (1, 2, 3)))
