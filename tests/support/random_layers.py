"""Random layers of every operator, from tiny to beyond the sizes at which a workspace's formula changes."""

import math


class Layers:
    """Each method bears an operator's name, and gives its inputs' shapes and its attributes."""

    def __init__(self, generator, small):
        self.pick, self.small = lambda *options: generator.choice(options), small

    def _channels(self):
        return self.pick(1, 2, 3, 4, 8, 12) if self.small else self.pick(1, 5, 8, 16, 27, 32, 64, 72, 128)

    def _rows(self):
        return self.pick(1, 7, 100) if self.small else self.pick(2049, 20_481, 90_000, 400_000)

    def _window(self, rank):
        """The attributes, the kernel, and the sizes of the input and of the output."""
        sides = (7, 8, 9) if self.small else (17, 40, 100, 333) if rank == 2 else (9, 20, 48)
        sizes, kernel, strides, dilations, pads = (
            [self.pick(*options) for _ in range(count)]
            for options, count in [
                (sides, rank),
                ((1, 2, 3), rank),
                ((1, 1, 2, 3), rank),
                ((1, 1, 2), rank),
                ((0, 1, 2), 2 * rank),
            ]
        )
        output = [
            (sizes[i] + pads[i] + pads[rank + i] - dilations[i] * (kernel[i] - 1) - 1) // strides[i] + 1
            for i in range(rank)
        ]
        return {"strides": strides, "pads": pads, "dilations": dilations}, kernel, sizes, output

    def _convolution(self, rank):
        window, kernel, sizes, output = self._window(rank)
        batch, (group, inputs, outputs) = (
            self.pick(1, 2, 3),
            (self.pick(1, 1, 2, 3), self._channels(), self._channels()),
        )
        if self.pick(0, 0, 0, 1):
            group, inputs, outputs = inputs, 1, 1
        shapes = {"input": [batch, group * inputs, *sizes], "weight": [group * outputs, inputs, *kernel]}
        return shapes, window | {"group": group}, output

    def conv(self):
        return self._convolution(self.pick(2, 3))[:2]

    def conv_transpose(self):
        shapes, attributes = self.conv()
        group, (outputs, inputs, *kernel) = attributes["group"], shapes["weight"]
        return shapes | {"weight": [inputs * group, outputs // group, *kernel]}, attributes

    def deform_conv(self):
        rank = self.pick(2, 2, 3)
        shapes, attributes, output = self._convolution(rank)
        batch, channels = shapes["input"][:2]
        groups, mask = math.gcd(channels, self.pick(1, 2, 8)), self.pick("none", "apart", "joint")
        samples = groups * math.prod(shapes["weight"][2:])
        shapes["offset"] = [batch, samples * (rank + (mask == "joint")), *output]
        if mask == "apart":
            shapes["mask"] = [batch, samples, *output]
        return shapes, attributes | {"offset_group": groups, "joint_mask": int(mask == "joint")}

    def deform_attention(self):
        points = [self.pick(1, 3, 4) for _ in range(self.pick(1, 3, 4))]
        batch, queries, heads = self.pick(1, 2), self._rows() // 4 + 1, self.pick(1, 3, 8)
        shapes = {
            "value": [batch, self._rows(), heads, self._channels()],
            "spatial_shapes": [len(points), 2],
            "level_start_index": [len(points)],
            "locations": [batch, queries, heads, sum(points), 2],
            "weights": [batch, queries, heads, sum(points)],
        }
        if self.pick(0, 1):
            shapes["reference"] = [self.pick(1, batch), queries, self.pick(1, len(points)), self.pick(2, 4)]
        return shapes, {"points_per_level": points, "softmax": self.pick(0, 1)}

    def deform_sample(self):
        window, kernel, sizes, output = self._window(2)
        group = self.pick(1, 2, 4)
        samples = group * math.prod(kernel)
        shapes = {"input": [2, *sizes, group * self._channels()], "offset": [2, *output, -(-3 * samples // 8) * 8]}
        if self.pick(0, 1):
            shapes |= {"offset": [2, *output, 2 * samples], "mask": [2, *output, samples]}
        return shapes, window | {"kernel_shape": kernel, "group": group}

    def active_pixels(self):
        return {"mask": [self.pick(1, 3), 1, *self._window(2)[2]]}, {}

    def masked_conv(self):
        shapes, attributes, output = self._convolution(2)
        return shapes | {"pixels": [self.pick(1, shapes["input"][0]), 1, *output], "count": [1]}, attributes

    def group_norm(self):
        groups = self.pick(1, 3, 8)
        return {"input": [self.pick(1, 4), groups * self._channels(), *self._window(self.pick(2, 3))[2]]}, {
            "groups": groups
        }

    group_statistics = group_norm

    def vol2col(self):
        window, kernel, sizes, _ = self._window(3)
        return {"input": [2, self.pick(1, 3, 8), *sizes]}, window | {"kernel_shape": kernel}

    def col2vol(self):
        window, kernel, sizes, output = self._window(3)
        columns = [2, self.pick(1, 3, 8) * math.prod(kernel), math.prod(output)]
        return {"columns": columns}, window | {"kernel_shape": kernel, "output_size": sizes}

    def voxelize(self):
        attributes = {"spatial_shape": self._window(3)[2], "capacity": self.pick(0, self._rows())}
        return {"points": [self.pick(1, 2), self._rows(), self.pick(3, 5)]}, attributes

    def hard_voxelize(self):
        shapes, attributes = self.voxelize()
        return shapes, attributes | {"max_points": self.pick(1, 5, 32), "keep_voxels": self.pick(0, self._rows())}

    def select_rows(self):
        return {"mask": [self._rows()]}, {}

    def unique_rows(self):
        return {"keys": [self._rows(), self.pick(1, 3, 4)]}, {}

    def nms(self):
        images, rows = self.pick(1, 2), self._rows()
        shapes = {"boxes": [images, rows, self.pick(2, 4, 5)], "scores": [images, self.pick(1, 3, 80), rows]}
        return shapes | {"threshold": [1]}, {"pre_max": self.pick(0, 500, 5000), "post_max": self.pick(0, 0, 83)}

    def roi_align(self):
        rows, sides = self._rows(), self._window(2)[2]
        shapes = {"input": [self.pick(1, 2), self._channels(), *sides], "boxes": [rows, 4], "images": [rows]}
        return shapes, {"output_height": self.pick(1, 7), "output_width": 2, "sampling_ratio": self.pick(0, 2)}

    def sort_rows(self):
        return {"keys": [self.pick(1, 4), self._rows(), self.pick(1, 3)]}, {"leading_bits": self.pick(5, 32)}

    def float_keys(self):
        return {"input": [self._rows(), self.pick(1, 3)]}, {}

    def integer_program(self):
        rows = self._rows()
        return {"steps": [self.pick(1, 9), 4], "input_0": [2, rows], "input_1": [self.pick(1, rows)]}, {}

    def patch_attention(self):
        rows, heads = self._rows(), self.pick(1, 3)
        shapes = {"qkv": [rows, 3 * heads * self.pick(5, 16, 32, 40)], "order": [rows], "frames": [rows]}
        shapes |= self.pick({}, {"cells": [rows, 3], "table": [15, heads]})
        return shapes, {"heads": heads, "patch_size": self.pick(4, 48), "equal_patches": self.pick(0, 1)}

    def scatter_rows(self):
        rows, channels = self._rows(), self._channels()
        shapes = {"base": [self._rows(), channels], "features": [rows, channels], "index": [rows]}
        return shapes, {"reduction": self.pick("sum", "mean", "max", "min", "last"), "include_base": self.pick(0, 1)}

    def bev_pool(self):
        points = [self._rows()]
        shapes = {"depth_index": points, "feature_index": points, "cells": points}
        shapes |= {"depth": [self._rows()], "features": [self._rows(), self._channels()]}
        return shapes, {"out_rows": self._rows(), "is_sorted": self.pick(0, 1)}

    def camera_attention(self):
        batch, queries, heads = self.pick(1, 2), self._rows() // 4 + 1, self.pick(1, 3, 8)
        cameras, levels, points = self.pick(1, 6), self.pick(1, 4), self.pick(1, 8, 13)
        shapes = {
            "value": [batch, self._rows(), heads, self._channels()],
            "spatial_shapes": [cameras, levels, 2],
            "level_start_index": [cameras, levels],
            "reference": [batch, queries, self.pick(1, points), cameras, 2],
            "weights": [batch, queries, heads, self.pick(1, cameras), levels, points],
        }
        return shapes | self.pick({}, {"offset": [batch, queries, heads, levels, points, 2]}), {}

    def sparse_sites(self):
        window, kernel, sizes, _ = self._window(self.pick(2, 3))
        attributes = {"kernel_shape": kernel, "spatial_shape": sizes, "capacity": self.pick(0, self._rows())}
        if self.pick(0, 0, 1):
            window, attributes = (
                {"strides": window["strides"]},
                {"kernel_shape": [1] * len(kernel), "rule": "minkowski"},
            )
        return {"coordinates": [self._rows(), len(kernel) + 1]}, window | attributes

    def sparse_cells(self):
        window, kernel, sizes, _ = self._window(self.pick(2, 3))
        attributes = {"kernel_shape": kernel, "spatial_shape": sizes, "capacity": self.pick(0, self._rows())}
        return {"coordinates": [self._rows(), len(kernel) + 1]}, window | attributes | {"batch_size": self.pick(1, 3)}

    def activate_rows(self):
        rows = self._rows()
        shapes = {name: [rows, self._channels()] for name in ("features", "joined")[: self.pick(1, 2)]}
        return shapes, {"function": self.pick("none", "layer_norm", "elu")}

    def sparse_map(self):
        window, kernel, *_ = self._window(self.pick(2, 3))
        shapes = {name: [self._rows(), len(kernel) + 1] for name in ("inputs", "outputs")}
        return shapes, window | {"kernel_shape": kernel, "transposed": self.pick(0, 1)}

    def sparse_pool(self):
        return {"features": [self._rows(), self._channels()], "map": [self.pick(1, 8, 27), self._rows()]}, {}

    def sparse_order(self):
        return {"map": self.sparse_pool()[0]["map"]}, {}

    def sparse_conv(self):
        shapes = self.sparse_pool()[0]
        return shapes | {"weight": [self._channels(), shapes["map"][0], shapes["features"][1]]}, {}

    def quantize_rows(self):
        return {"features": [self._rows(), self._channels()]}, {"step": 0.25}

    def sparse_conv_int8(self):
        (taps, rows), words, columns = self.sparse_pool()[0]["map"], self.pick(4, 8, 12, 32), self._channels()
        shapes = {
            "packed_features": [self._rows(), words],
            "map": [taps, rows],
            "packed_weight": [columns, taps, words],
        }
        outputs = self.pick({}, {"output_step": 0.25}, {"output_step": 0.25, "float_output": 0})
        return shapes | self.pick({}, {"residual": [rows, columns]}), outputs

    def to_dense(self):
        rows, sizes = self._rows(), self._window(self.pick(2, 3))[2]
        return {"features": [rows, self._channels()], "coordinates": [rows, len(sizes) + 1]}, {"spatial_shape": sizes}

    def direct_max_pool(self):
        pairs = [self._rows()]
        shapes = {"in_map": pairs, "out_map": pairs, "features": [self._rows(), self._channels()]}
        return shapes, {"out_rows": self._rows(), "is_sorted": self.pick(0, 1)}

    def flex_pool(self):
        batch, points = self.pick(1, 2), self._rows()
        return {"features": [batch, self._channels(), points], "neighbours": [batch, self.pick(3, 8), points]}, {}

    def flex_conv(self):
        shapes, axes = self.flex_pool()[0], self.pick(2, 3)
        batch, channels, points = shapes["features"]
        shapes |= {"weight": [self._channels(), axes + 1, channels], "positions": [batch, axes, points]}
        return shapes, {"transposed": self.pick(0, 1)}

    def knn(self):
        return {"positions": [2, 3, self._rows()]}, {"k": self.pick(1, 8, 20)}
