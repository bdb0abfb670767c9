"""Deformable DETR with a ResNet-18, from a config and with random weights. It needs `pip install transformers`."""

import torch
import transformers

from samples.demo import Outputs, Sample
from samples.weights import calibrate


def sample(layers: int = 3, size: tuple[int, int] = (480, 640)) -> Sample:
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig.from_dict(
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "out_indices": [2, 3, 4]}
    )
    config = transformers.DeformableDetrConfig(backbone_config=backbone, encoder_layers=layers, decoder_layers=layers)
    model, image = transformers.DeformableDetrForObjectDetection(config), torch.randn(1, 3, *size)
    offsets = [layer for name, layer in model.named_modules() if name.endswith("sampling_offsets")]
    calibrate(model, [image], offsets, sigma=1.0)

    def detections(inputs: Outputs, _: Outputs) -> Outputs:
        found = model(**inputs)
        return {"logits": found.logits, "pred_boxes": found.pred_boxes}

    return Sample("detr", model, {"pixel_values": image}, expect=detections)
