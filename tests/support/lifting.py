"""Camera features that are lifted by their depths and summed into cells, as ONNX graphs. It needs no PyTorch."""

from collections import Counter

import numpy as np

from tests.support.row_programs import FLOAT, counted
from trtconv.graph import edit
from trtconv.graph.fusing import bev_pooling

CAMERAS, BINS, PIXELS, CHANNELS, CELLS = 2, 5, 21, 12, 30
POINTS = CAMERAS * BINS * PIXELS
PORTS = {"depth": (FLOAT, [CAMERAS, 1, BINS, PIXELS]), "features": (FLOAT, [CAMERAS, CHANNELS, 1, PIXELS])}


def frame(seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, (_, shape) in PORTS.items()}


def calibration(seed=0):
    """Each point's cell. Some are outside the grid, and a few cells get most points."""
    return (np.random.default_rng(seed).random(POINTS) ** 3 * (CELLS + 6)).astype(np.int32) - 2


def lifted(g):
    return g("Reshape", g("Transpose", g("Mul", "depth", "features"), perm=[0, 2, 3, 1]), [-1, CHANNELS])


def splatted(g, rows, cells):
    """The rows inside the grid, summed into their cells."""
    inside = g.listed(g("And", g("Greater", cells, np.int32(-1)), g("Less", cells, np.int32(CELLS))))
    places = g("Unsqueeze", g("Cast", g("Gather", cells, inside), to=7), [1])
    return g("ScatterND", np.zeros((CELLS, CHANNELS)), places, g("Gather", rows, inside), reduction="add")


def by_numpy(depth, features, cells):
    rows = (depth.astype(float) * features).transpose(0, 2, 3, 1).reshape(-1, CHANNELS)
    return (cells == np.arange(CELLS)[:, None]) @ rows


def pooled(path, **settings):
    """What an engine is built from, before it gets a precision, and how many nodes of each type it has."""
    model = counted(path, poison=0, **settings)
    bev_pooling.precompute(model)
    bev_pooling.pool_products(model)
    return model, Counter(node.op_type for node in edit.walk(model))
