"""Random weights under which a network is neither trivial nor chaotic, so that a comparison means something."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


@torch.no_grad()
def calibrate(
    model: nn.Module, inputs: Sequence[Tensor], offset_layers: Sequence[nn.Module] = (), sigma: float = 0.25
) -> None:
    """Sets BatchNorm's statistics from one batch, and scales each offset layer to give offsets of this deviation."""

    def rescale(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        factor = sigma / output.std()
        for parameter in layer.parameters():
            parameter.mul_(factor)
        return output * factor

    for layer in offset_layers:
        for parameter in layer.parameters():
            parameter.normal_(std=0.01)
    hooks = [layer.register_forward_hook(rescale) for layer in offset_layers]
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            module.weight.mul_(torch.empty_like(module.weight).uniform_(0.5, 1.5))
            module.bias.copy_(module.weight * torch.rand_like(module.bias))
    model.train()(*inputs)
    model.eval()
    for hook in hooks:
        hook.remove()
