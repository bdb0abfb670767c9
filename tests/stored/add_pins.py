"""python -m tests.stored.add_pins: pins each version of an operator that has no pins. It never replaces a file."""

import ctypes
import gzip
import json
import random

import torch

from tests.support import fused, pinned_calls, pins
from tests.support.examples import BY_NAME
from tests.support.kernels import ARITHMETICS
from tests.support.packs import as_pack_plugin, random_pack
from tests.support.plugin_host import Host
from tests.support.random_layers import Layers
from tests.support.stored import NEWEST
from trtconv import native
from trtconv.operators.deformable import DEFORM_CONV_PACK

LAYERS = 40  # Of each operator. A quarter are small enough for the reference.


def pin(host, name, number):
    generator, small = random.Random(f"{name} {number}"), number % 4 == 0
    shapes, attributes = getattr(Layers(generator, small), name)()
    layer = {
        "operator": name,
        "arithmetic": generator.choice(ARITHMETICS),
        "fp32_offsets": generator.random() < 0.5,
        "shapes": shapes,
        "attributes": attributes,
    }
    plugin = pinned_calls.plugin_of(layer)
    found = {"layer": layer, "plugin": plugin, **pins.requests(host, plugin)}
    if "weight" in shapes:
        found["packed_weight"] = pinned_calls.packed_weight(layer)
    if "offset" in shapes and name.startswith("deform") and small:
        found["offset_fingerprint"] = pinned_calls.offset_fingerprint(layer)
    return found


def pin_pack(host, number):
    plugin = as_pack_plugin(*random_pack(random.Random(number), (torch.float16, torch.bfloat16)[number % 2]))
    return {"layer": {"operator": "deform_conv_pack"}, "plugin": plugin, **pins.requests(host, plugin)}


def store(operator, found):
    path = NEWEST / "pins" / f"{operator.name}.{operator.version}.json.gz"
    if not path.exists():
        path.write_bytes(gzip.compress(json.dumps(list(found)).encode(), mtime=0))


def main():
    host = Host(11)
    ctypes.CDLL(str(native.library_path("trtconv_trt11")))
    for name, operator in BY_NAME.items():
        store(operator, (pin(host, name, number) for number in range(LAYERS)))
    store(DEFORM_CONV_PACK, (pin_pack(host, number) for number in range(LAYERS)))
    for operator, draw in fused.DRAWS.items():
        layer, plugins = {"operator": operator.name}, fused.random_plugins(draw, LAYERS)
        store(operator, ({"layer": layer, "plugin": plugin, **pins.requests(host, plugin)} for plugin in plugins))


if __name__ == "__main__":
    main()
