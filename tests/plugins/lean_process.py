"""Loads our adapter into a lean TensorRT, and stores and restores every plugin. One TensorRT needs one process.

lean_process.py LIBRARY MAJOR STEPS EXAMPLES.json
"""

import ctypes
import json
import sys
from pathlib import Path

import pytest

from tests.support.plugin_host import Host, RefusedError
from trtconv import native

library, major, steps, examples = sys.argv[1:]
host = Host(major, ctypes.CDLL(library))
adapter = native.library_path(f"trtconv_trt{major}")
for step in steps.split(","):
    if step == "dlopen":
        ctypes.CDLL(str(adapter))
    else:
        assert host.load_library(adapter) or step == "loadLibrary again"

examples = json.loads(Path(examples).read_text())
for example in examples:
    tensors = (native.Tensor * len(example["tensors"]))(
        *(native.Tensor.of(0, *tensor) for tensor in example["tensors"])
    )
    for version in ("1", "v2"):
        creator = host.creator(example["type"], version)
        blob = host.build(creator, example["attributes"], tensors).blob
        assert host.run(creator, blob).blob == blob
        if "blob" in example:
            assert host.run(creator, bytes.fromhex(example["blob"])).blob_bytes
        damaged = blob[:-1] + bytes([blob[-1] ^ 1])
        for bad in (
            b"",
            blob[:3],
            blob[: len(blob) // 2],
            blob[:-1],
            damaged,
            b"\xff" * 64,
            blob[:4] + b"\x63" + blob[5:],
        ):
            with pytest.raises(RefusedError):
                host.run(creator, bad)
        for name in example["attributes"]:
            with pytest.raises(RefusedError):
                host.build(
                    creator, {key: value for key, value in example["attributes"].items() if key != name}, tensors
                )
print(f"checked {len(examples)}")
