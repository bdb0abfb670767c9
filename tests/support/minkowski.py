"""Small programs that run on MinkowskiEngine and on our stand-in alike.

Where MinkowskiEngine 0.5.4 is installed, `python -m tests.support.minkowski` stores its results.
"""

import importlib
import operator
from pathlib import Path

import numpy as np
import torch

STORED = Path(__file__).with_name("minkowski_0.5.4.npz")


def points(seed, sizes, extent=6, rank=3, channels=2):
    """Around the origin, and several in some cells."""
    random = np.random.RandomState(seed)
    places = random.uniform(-extent / 2, extent / 2, (sum(sizes), rank))
    coordinates = np.column_stack([np.repeat(range(len(sizes)), sizes), places])
    return torch.tensor(random.randn(sum(sizes), channels)).float(), torch.tensor(coordinates).float()


def in_order(features, coordinates):
    return np.column_stack([coordinates, features])[np.lexsort(np.asarray(coordinates).T[::-1])]


def results(ME):
    def filled(layer):
        random = np.random.RandomState(0)
        for _, parameter in sorted(layer.named_parameters()):
            parameter.copy_(torch.tensor(random.uniform(-1, 1, parameter.shape)))
        return layer.eval()

    def layer(name, *args, **kwargs):
        return filled(getattr(ME, f"Minkowski{name}")(*args, **kwargs, dimension=3))

    def cross(size, stride):
        return ME.KernelGenerator(size, stride, region_type=ME.RegionType.HYPER_CROSS, dimension=3)

    def positive(x, channel):
        return ME.MinkowskiPruning()(x, x.F[:, channel] > 0)

    blocks, modes = importlib.import_module("MinkowskiEngine.modules.resnet_block"), ME.SparseTensorQuantizationMode
    down, up = layer("Convolution", 2, 2, 2, 2), layer("ConvolutionTranspose", 2, 2, 2, 2)
    shortcut, average = layer("Convolution", 2, 4, 1, 2), ME.MinkowskiGlobalAvgPooling()
    programs = {
        "first of equal sites": lambda x: x,
        "uneven window": lambda x: layer("Convolution", 2, 2, [3, 2, 1], [1, 2, 1], [2, 1, 1], True)(down(x)),
        "cross": layer("Convolution", 2, 2, kernel_generator=cross([5, 3, 1], 2)),
        "transposed cross": lambda x: layer("ConvolutionTranspose", 2, 2, kernel_generator=cross(3, 2))(down(x)),
        "two levels up": lambda x: layer("ConvolutionTranspose", 2, 2, 4, 4)(down(down(x))),
        "up to a new stride": lambda x: up(layer("Convolution", 2, 2, 4, 4)(x)),
        "up from pruned sites": lambda x: up(down(positive(x, 0))),
        "generative": lambda x: layer("GenerativeConvolutionTranspose", 2, 1, [3, 2, 1], 2)(down(positive(x, 0))),
        "onto given sites": lambda x: layer("Convolution", 2, 2, 3)(x, positive(x, 0)),
        "channelwise": layer("ChannelwiseConvolution", 2, 3, 2, bias=True),
        "average of cells": layer("AvgPooling", 3, 3),
        "average of windows": layer("AvgPooling", 3, 2),
        "maximum": layer("MaxPooling", 2, 2),
        "sum": layer("SumPooling", 3),
        "unpooling": lambda x: layer("PoolingTranspose", 3, 2)(down(x)),
        "global maximum": ME.MinkowskiGlobalMaxPooling(),
        "global sum": ME.MinkowskiGlobalSumPooling(),
        "broadcast": lambda x: ME.MinkowskiBroadcastConcatenation()(x, average(x)),
        "instance norm": filled(ME.MinkowskiInstanceNorm(2)),
        "sinusoidal": filled(ME.MinkowskiSinusoidal(2, 3)),
        "variance": lambda x: ME.var(x, x * x, x + x),
        "union": lambda x: ME.MinkowskiUnion()(positive(x, 0), positive(x, 1)),
        "difference": lambda x: operator.sub(positive(x, 0), positive(x, 1)),
        "product": lambda x: operator.mul(positive(x, 0), positive(x, 1)),
        "basic block": filled(blocks.BasicBlock(2, 4, 2, 2, shortcut, dimension=3)),
        "bottleneck": filled(blocks.Bottleneck(2, 1, 2, 1, shortcut, dimension=3)),
    }
    of_fields = {
        "mean of points": lambda x: x.sparse(2),
        "sum of points": lambda x: x.sparse(quantization_mode=modes.UNWEIGHTED_SUM),
        "slice": lambda x: x.sparse().cat_slice(x),
        "interpolation": lambda x: down(x.sparse()).interpolate(x),
    }
    features, coordinates = points(0, [40, 20])
    found = {name: run(ME.SparseTensor(features.clone(), coordinates.floor().int())) for name, run in programs.items()}
    found |= {name: run(ME.TensorField(features, coordinates)) for name, run in of_fields.items()}
    found = {name: in_order(x.F, x.C).astype(np.float32) for name, x in found.items()}
    cloud = coordinates[:, 1:].numpy()
    quantised = ME.utils.sparse_quantize(cloud, features, quantization_size=1.5, return_index=True, return_inverse=True)
    collated = ME.utils.sparse_collate([cloud[:5], cloud[5:9]], [features[:5], features[5:9]])
    return found | {f"utils {index}": np.asarray(part) for index, part in enumerate(quantised + collated)}


if __name__ == "__main__":
    with torch.no_grad():
        np.savez_compressed(STORED, **results(importlib.import_module("MinkowskiEngine")))
