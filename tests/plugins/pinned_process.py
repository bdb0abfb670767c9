"""Prints what today's library asks of TensorRT for each pinned plugin. Its registry needs a process of its own."""

import ctypes
import json

from tests.support import pins
from tests.support.plugin_host import Host
from trtconv import native

host = Host(11)
ctypes.CDLL(str(native.library_path("trtconv_trt11")))
print(json.dumps([pins.requests(host, pin["plugin"]) for pin in pins.load()]))
