"""The layers that read a window of sites: convolutions and local pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from trtconv.errors import Error
from trtconv_torch.minkowski.manager import CoordinateMapKey
from trtconv_torch.minkowski.tensors import SparseTensor, shared_manager
from trtconv_torch.minkowski.windows import KernelGenerator
from trtconv_torch.ops.arguments import Ints


class MinkowskiModuleBase(nn.Module):
    pass


class _Windowed(MinkowskiModuleBase):
    is_transpose = False

    def __init__(
        self, given: KernelGenerator | None, size: Ints, stride: Ints, dilation: Ints, dimension: int | None
    ) -> None:
        super().__init__()
        self.kernel_generator = given or KernelGenerator(size, stride, dilation, dimension=dimension)
        self.dimension = self.kernel_generator.dimension

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)

    def _outputs(self, input: SparseTensor, wanted: Any, pooling: bool = False) -> tuple[CoordinateMapKey, Tensor]:
        """The output's sites, and their neighbours among the input's."""
        name, kernel = type(self).__name__, self.kernel_generator
        if not isinstance(input, SparseTensor) or self.dimension != input.D:
            raise Error(f"{name} takes a MinkowskiEngine SparseTensor with {self.dimension} spatial axes.")
        manager, source = input.coordinate_manager, input.coordinate_key
        if getattr(self, "use_mm", False):
            key = source
        elif wanted is None:
            key = manager._finer(source, kernel) if self.is_transpose else manager.stride(source, kernel.kernel_stride)
        elif isinstance(wanted, SparseTensor):
            shared_manager([input, wanted])
            key = wanted.coordinate_key
        elif isinstance(wanted, CoordinateMapKey):
            key = wanted
        else:
            raise Error(f"in trtconv's MinkowskiEngine, {name} takes its coordinates as a SparseTensor or its key.")
        return key, kernel._neighbours(source.sites, key.sites, self.is_transpose, pooling)


class _Weighted(_Windowed):
    kernel: nn.Parameter
    bias: nn.Parameter | None

    def _add_parameters(self, in_channels: int, out_channels: int, shape: tuple[int, ...], bias: bool) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(1, out_channels)) if bias else None
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        fan = (self.out_channels if is_transpose else self.in_channels) * self.kernel_generator.kernel_volume
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(fan**-0.5), fan**-0.5)

    def _matrices(self) -> Tensor:
        return self.kernel

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        key, neighbours = self._outputs(input, coordinates)
        weight, bias = self.kernel_generator._weight(self._matrices()), None if self.bias is None else self.bias[0]
        return input._with(key.sites.convolve(input.F, neighbours, weight, bias), key)


class MinkowskiConvolutionBase(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints = -1,
        stride: Ints = 1,
        dilation: Ints = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: object = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_generator, kernel_size, stride, dilation, dimension)
        if expand_coordinates and not self.is_transpose:
            raise Error("trtconv's MinkowskiEngine has expand_coordinates only for transposed layers.")
        kernel = self.kernel_generator
        kernel.expand_coordinates = expand_coordinates
        self.use_mm = kernel.kernel_volume == 1 and set(kernel.kernel_stride) == {1}
        taps = () if self.use_mm else (kernel.kernel_volume,)
        self._add_parameters(in_channels, out_channels, (*taps, in_channels, out_channels), bias)


class MinkowskiConvolution(MinkowskiConvolutionBase):
    pass


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    is_transpose = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["expand_coordinates"] = True
        super().__init__(*args, **kwargs)


class MinkowskiChannelwiseConvolution(_Weighted):
    def __init__(
        self,
        in_channels: int,
        kernel_size: Ints = -1,
        stride: Ints = 1,
        dilation: Ints = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(kernel_generator, kernel_size, stride, dilation, dimension)
        self._add_parameters(in_channels, in_channels, (self.kernel_generator.kernel_volume, in_channels), bias)

    def _matrices(self) -> Tensor:
        return self.kernel[:, None] * torch.eye(self.in_channels, dtype=self.kernel.dtype, device=self.kernel.device)


class _Pooling(_Windowed):
    reduction: str

    def __init__(
        self,
        kernel_size: Ints = -1,
        stride: Ints = 1,
        dilation: Ints = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_generator, kernel_size, stride, dilation, dimension)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        key, neighbours = self._outputs(input, coordinates, pooling=True)
        pooled = torch.ops.trtconv.sparse_pool(input.F, neighbours, key.sites.count, reduction=self.reduction)
        return input._with(pooled, key)


class MinkowskiMaxPooling(_Pooling):
    reduction = "max"


class MinkowskiAvgPooling(_Pooling):
    reduction = "mean"


class MinkowskiSumPooling(_Pooling):
    reduction = "sum"


class MinkowskiPoolingTranspose(_Pooling):
    is_transpose, reduction = True, "sum"

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints,
        dilation: Ints = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates
