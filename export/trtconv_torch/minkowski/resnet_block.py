"""`MinkowskiEngine.modules.resnet_block`. Checkpoints fix the names conv1, norm1, conv2 and so on."""

from collections.abc import Sequence

from torch import nn

from trtconv_torch.minkowski.convolution import MinkowskiConvolution
from trtconv_torch.minkowski.layers import ACTIVATIONS, MinkowskiBatchNorm
from trtconv_torch.minkowski.tensors import SparseTensor


class _Residual(nn.Module):
    expansion: int
    _kernel_sizes: Sequence[int]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        sizes = self._kernel_sizes
        for index, size in enumerate(sizes):
            inputs, outputs = planes if index else inplanes, planes * (self.expansion if index == 2 else 1)
            step = stride if index == sizes.index(3) else 1
            layer = MinkowskiConvolution(inputs, outputs, size, step, dilation if size > 1 else 1, dimension=dimension)
            self.add_module(f"conv{index + 1}", layer)
            self.add_module(f"norm{index + 1}", MinkowskiBatchNorm(outputs, momentum=bn_momentum))
        self.relu, self.downsample = ACTIVATIONS["MinkowskiReLU"](inplace=True), downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        branch = x
        for number in range(1, len(self._kernel_sizes) + 1):
            branch = getattr(self, f"conv{number}")(self.relu(branch) if number > 1 else branch)
            branch = getattr(self, f"norm{number}")(branch)
        branch += x if self.downsample is None else self.downsample(x)
        return self.relu(branch)


class BasicBlock(_Residual):
    expansion, _kernel_sizes = 1, (3, 3)


class Bottleneck(_Residual):
    expansion, _kernel_sizes = 4, (1, 3, 1)
