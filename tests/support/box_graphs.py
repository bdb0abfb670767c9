"""ONNX graphs that suppress and pool boxes, and frames for them. It needs no PyTorch."""

import numpy as np

from tests.support.row_programs import FLOAT, Graph


def frame(rows, classes=3, images=2, shift=0.0, seed=0):
    """Some boxes have their corners swapped, and some scores are equal."""
    generator = np.random.default_rng(seed)
    corners = generator.uniform(0, 3 * rows**0.5, (images, rows, 2))
    boxes = np.concatenate([corners, corners + generator.uniform(-2, 9, corners.shape)], 2)
    scores = generator.integers(0, 200, (images, classes, rows)) / 200 + shift
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


def ports(rows, classes=3, images=2):
    return {"boxes": (FLOAT, [images, rows, 4]), "scores": (FLOAT, [images, classes, rows])}


def by_class(path, rows="n", most=7, **attributes):
    """The selected triples, and their scores."""
    g = Graph()
    found = g("NonMaxSuppression", "boxes", "scores", [most], [0.3], [0.5], **attributes)
    return g.save(path, ports(rows), [found, g("GatherND", "scores", found)])


def two_stages(path, rows="n"):
    """A filter, suppression of what it leaves, and the features in the five best boxes."""
    g = Graph()
    scores = g("Reshape", "scores", [-1])
    places = g.listed(g("Greater", scores, 0.5))
    boxes, scores = g("GatherND", g("Reshape", "boxes", [-1, 4]), places), g("GatherND", scores, places)
    found = g("NonMaxSuppression", g("Unsqueeze", boxes, [0]), g("Unsqueeze", scores, [0, 1]), [2**63 - 1], [0.3])
    found = g("Slice", found, [0], [5], [0])
    boxes, features = g("Gather", boxes, g.column(found, 2)), np.random.default_rng(0).standard_normal((1, 3, 9, 11))
    pooled = g("RoiAlign", features, boxes, g.column(found, 0), output_height=2, output_width=3, spatial_scale=0.3)
    return g.save(path, ports(rows, 1, 1), [boxes, pooled])
