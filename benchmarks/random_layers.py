"""Random layers of the operators that choose among kernels, drawn so that each kernel supports some."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from trtconv.operators import OPERATORS
from trtconv_torch.calls import Call

_WIDTHS = (1, 2, 3, 4, 7, 8, 12, 16, 24, 32, 32, 48, 64, 64, 64, 96, 128, 128, 136, 256, 512)
Arguments = dict[str, Any]


class RandomLayers:
    """Each public method but `call` bears an operator's name. A layer's widest tensor has about `elements`."""

    def __init__(self, generator: random.Random, elements: int, dtype: torch.dtype, device: str) -> None:
        self._generator, self._elements, self._dtype, self._device = generator, elements, dtype, device

    def call(self, name: str) -> Call:
        operator, arguments = next(each for each in OPERATORS if each.name == name), getattr(self, name)()
        return Call(operator, [arguments.pop(port.name, None) for port in operator.inputs], arguments)

    def conv(self) -> Arguments:
        kind = self._pick("any", "any", "few inputs", "few outputs", "offsets", "depthwise", "depthwise")
        rank, groups, inputs, outputs = self._pick(2, 3, 3), 1, self._pick(*_WIDTHS[:-2]), self._pick(*_WIDTHS)
        if kind == "any":
            groups = self._pick(1, 1, 1, 2)
        elif kind == "few inputs":
            inputs = self._pick(1, 2, 3, 4)
        elif kind == "few outputs":
            outputs = self._pick(1, 1, 2, 3, 4, 7)
        elif kind == "offsets":
            rank, inputs, outputs = 2, self._pick(64, 128, 192, 512), self._pick(2, 9, 18, 27, 32)
        else:
            groups, inputs, outputs = inputs + 1, 1, 1
        return self._convolution(rank, groups, inputs, outputs, 0)[0]

    def deform_conv(self) -> Arguments:
        kind, rank = self._pick("any", "any", "any", "any", "per channel", "depthwise"), self._pick(2, 2, 2, 3)
        groups, inputs, outputs = self._pick(1, 1, 1, 2), self._pick(*_WIDTHS[:-1]), self._pick(*_WIDTHS)
        offset_groups = math.gcd(groups * inputs, self._pick(1, 1, 1, 2, 3, 8, 16))
        if kind == "per channel":
            groups, inputs = 1, (offset_groups := self._pick(1, 2, 3, 7, 16))
        elif kind == "depthwise":
            groups, inputs, outputs = groups * inputs, 1, 1
        layer, (batch, _, *size) = self._convolution(rank, groups, inputs, outputs, rank * offset_groups)
        samples, mask = offset_groups * math.prod(layer["weight"].shape[2:]), self._pick("none", "apart", "joint")
        joint = int(mask == "joint")
        layer["offset"] = self._floats(batch, samples * (rank + joint), *size, scale=self._pick(0.5, 2, 2))
        if mask == "apart":
            layer["mask"] = self._floats(batch, samples, *size)
        return layer | {"offset_group": offset_groups, "joint_mask": joint, "mask_sigmoid": joint}

    def deform_sample(self) -> Arguments:
        groups, channels = self._pick(1, 2, 5), self._pick(3, 8, 16, 16, 32)
        window, kernel, batch, size, output = self._window(2, groups * channels, 2 * groups)
        samples = groups * math.prod(kernel)
        return window | {
            "input": self._floats(batch, *size, groups * channels),
            "offset": self._floats(batch, *output, 2 * samples, scale=2),
            "mask": self._floats(batch, *output, samples),
            "kernel_shape": kernel,
            "group": groups,
            "softmax": self._pick(0, 1),
        }

    def deform_attention(self) -> Arguments:
        levels = [(self._pick(1, 5, 20), self._pick(2, 7, 31)) for _ in range(self._pick(1, 3, 4))]
        starts = [sum(map(math.prod, levels[:index])) for index in range(len(levels) + 1)]
        points = [self._pick(1, 3, 4) for _ in levels]
        batch, queries, heads = self._pick(1, 2), self._pick(100, 333, starts[-1]), self._pick(3, 8)
        return {
            "value": self._floats(batch, starts[-1], heads, self._pick(4, 8, 12, 16, 32, 32, 36, 80)),
            "spatial_shapes": torch.tensor(levels, dtype=torch.int32, device=self._device),
            "level_start_index": torch.tensor(starts[:-1], dtype=torch.int32, device=self._device),
            "locations": self._floats(batch, queries, heads, sum(points), 2, scale=0.3).float() + 0.5,
            "weights": self._floats(batch, queries, heads, sum(points)),
            "points_per_level": points,
            "softmax": self._pick(0, 1),
        }

    def sparse_conv(self) -> Arguments:
        inputs, outputs, taps = self._pick(*_WIDTHS[:-4]), self._pick(*_WIDTHS[:-2]), self._pick(1, 8, 9, 27)
        rows = self._points(max(inputs, outputs, taps))
        return self._fusion(rows, outputs) | {
            "features": self._floats(rows, inputs),
            "map": self._integers(-rows, rows, taps, rows),
            "weight": self._floats(outputs, taps, inputs, scale=(taps * inputs) ** -0.5),
        }

    def flex_conv(self) -> Arguments:
        inputs, outputs, axes = self._pick(*_WIDTHS[:-2]), self._pick(*_WIDTHS[:-4]), self._pick(2, 3, 3)
        batch, points = self._pick(1, 2), self._points(max(inputs, outputs))
        return self._fusion(batch, outputs, points) | {
            "features": self._floats(batch, inputs, points),
            "weight": self._floats(outputs, axes + 1, inputs, scale=0.2 * inputs**-0.5),
            "neighbours": self._integers(-1, points, batch, self._pick(3, 8, 8, 20), points),
            "positions": self._floats(batch, axes, points).float(),
        }

    def knn(self) -> Arguments:
        """Distances between integers are exact in FP32."""
        shape = self._pick(1, 2), self._pick(1, 2, 3, 3, 4), self._points(128)
        return {"positions": self._integers(0, 200, *shape).float(), "k": self._pick(1, 8, 16, 40)}

    def _pick(self, *options: Any) -> Any:
        return self._generator.choice(options)

    def _floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=self._device)).to(self._dtype)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.int32, device=self._device)

    def _points(self, width: int) -> int:
        return math.ceil(self._generator.uniform(0.5, 1) * self._elements / max(width, 16))

    def _fusion(self, *output: int) -> Arguments:
        tensors = {"scale": self._floats(output[1]).float(), "bias": self._floats(output[1], scale=0.3).float()}
        tensors["residual"] = self._floats(*output, scale=0.3)
        kept = {name: tensor for name, tensor in tensors.items() if self._pick(0, 0, 1)}
        return kept | {"activation": self._pick("none", "leaky_relu", "silu"), "alpha": 0.5}

    def _window(self, rank: int, width: int, tap_width: int) -> tuple[Arguments, list[int], int, list[int], list[int]]:
        """The attributes, the kernel, the batch, and the sizes of the input and of the output.

        A pixel has `width` channels of features, and `tap_width` of offsets for each tap.
        """
        if self._pick(0, 1, 1, 1):
            large = (5, 7) if rank == 2 or (width <= 64 and not tap_width) else ()
            kernel, strides = [self._pick(1, 3, 3, 3, 3, *large)] * rank, [self._pick(1, 1, 1, 2)] * rank
            dilations, pads = [1] * rank, [kernel[0] // 2] * 2 * rank
        else:
            kernel, strides, dilations, pads = (
                [self._pick(*options) for _ in range(count * rank)]
                for options, count in [((1, 2, 3, 3), 1), ((1, 1, 1, 2, 3), 1), ((1, 1, 2), 1), ((0, 1, 2), 2)]
            )
        batch = self._pick(1, 1, 2, 3)
        side = (self._points(max(width, tap_width * math.prod(kernel))) / batch) ** (1 / rank)
        size = [max(5, round(side * self._generator.uniform(0.6, 1.6))) for _ in range(rank)]
        output = [
            (size[i] + pads[i] + pads[rank + i] - dilations[i] * (kernel[i] - 1) - 1) // strides[i] + 1
            for i in range(rank)
        ]
        return {"strides": strides, "pads": pads, "dilations": dilations}, kernel, batch, size, output

    def _convolution(
        self, rank: int, groups: int, inputs: int, outputs: int, tap_width: int
    ) -> tuple[Arguments, tuple[int, ...]]:
        """`inputs` and `outputs` are of one group. It also gives the output's shape."""
        window, kernel, batch, size, output = self._window(rank, groups * max(inputs, outputs), tap_width)
        weight = self._floats(groups * outputs, inputs, *kernel, scale=(inputs * math.prod(kernel)) ** -0.5)
        layer = {"input": self._floats(batch, groups * inputs, *size), "weight": weight, "group": groups}
        shape = (batch, groups * outputs, *output)
        return layer | window | self._fusion(*shape), shape
