"""What an engine stores of a layer beside its plugin, as a release had it. tests/stored/add_pins.py writes it.

A pin has a `layer` (operator, arithmetic, shapes and attributes), the `plugin` that was made of it, and what the
plugin asked of TensorRT. This module imports no PyTorch.
"""

import gzip
import hashlib
import json
import math

import numpy as np

from tests.support.plugin_host import tensor_array
from tests.support.stored import ROOT
from trtconv import native


def load():
    return [
        pin for path in sorted(ROOT.glob("v*/pins/*.json.gz")) for pin in json.loads(gzip.decompress(path.read_bytes()))
    ]


def requests(host, plugin):
    """The host fails unless the plugin takes the formats and gives the shapes of its `tensors`."""
    tensors = plugin["tensors"]
    v3, v2 = (
        host.build(host.creator(plugin["type"], interface), plugin["attributes"], tensor_array(tensors))
        for interface in ("1", "v2")
    )
    linear = tensor_array([(kind, native.LINEAR, shape) for kind, _, shape in tensors])
    return {
        "workspace": [
            v3.workspace_bytes,
            v2.workspace_bytes,
            native.Layer(plugin["type"], plugin["attributes"]).workspace_bytes(linear),
        ],
        "tactics": v3.tactics[: v3.tactic_count],
    }


def pattern(shape):
    """Integers from 1 to 251, which every float type holds, in an order without a short period."""
    index = np.arange(math.prod(shape), dtype=np.uint64)
    return (
        (index * np.uint64(2654435761) // np.uint64(4099) % np.uint64(251) + np.uint64(1))
        .astype(np.float32)
        .reshape(shape)
    )


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array, np.float32).tobytes()).hexdigest()[:16]
