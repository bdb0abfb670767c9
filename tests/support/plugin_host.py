"""The Python side of tests/cpp/plugin_host.cpp."""

import ctypes
import sys
from ctypes import c_char_p, c_void_p
from pathlib import Path

import pytest

from trtconv import native


class Result(ctypes.Structure):
    _fields_ = (
        ("workspace_bytes", ctypes.c_int64),
        ("blob_bytes", ctypes.c_int32),
        ("tactic_count", ctypes.c_int32),
        ("tactics", ctypes.c_int32 * 64),
        ("stored", ctypes.c_ubyte * 4096),
    )

    @property
    def blob(self):
        return bytes(self.stored[: self.blob_bytes])


class RefusedError(Exception):
    pass


def lean_library(major):
    path = Path(sys.prefix, f"lean/{major}/tensorrt_lean_libs/libnvinfer_lean.so.{major}")
    if not path.exists():
        pytest.skip("needs the lean TensorRT that `make test` installs")
    return path


def tensor_array(tensors, address=0):
    """Of (type, layout, shape) triples."""
    return (native.Tensor * len(tensors))(*(native.Tensor.of(address, *tensor) for tensor in tensors))


class Host:
    """Uses the registry of `tensorrt`, a loaded library, or else its own."""

    def __init__(self, major, tensorrt=None, name=None):
        mode = ctypes.RTLD_LOCAL if tensorrt else ctypes.RTLD_GLOBAL
        self._host = ctypes.CDLL(str(native.library_path(name or f"plugin_host{major}")), mode)
        self._host.host_find_creator.restype = self._host.host_load_library.restype = c_void_p
        self._host.host_build.restype = self._host.host_run.restype = c_char_p
        get_registry = (tensorrt or self._host).getPluginRegistry
        get_registry.restype = c_void_p
        self._registry = c_void_p(get_registry())

    def load_library(self, path):
        return self._host.host_load_library(self._registry, str(path).encode())

    def creator(self, node_type, version):
        return c_void_p(self._host.host_find_creator(self._registry, node_type.encode(), version.encode()))

    def _call(self, function, creator, *arguments):
        assert creator, "the creator is not registered"
        result = Result()
        if failure := function(creator, *arguments, ctypes.byref(result)):
            raise RefusedError(failure.decode(errors="replace"))
        return result

    def build(self, creator, attributes, tensors):
        items = native.attribute_array(attributes)
        return self._call(self._host.host_build, creator, items, len(items), tensors, len(tensors))

    def run(self, creator, blob, tensors=(), tactic=0, workspace=0, stream=0):
        arguments = (blob, len(blob), tensors or None, len(tensors), tactic, c_void_p(workspace), c_void_p(stream))
        return self._call(self._host.host_run, creator, *arguments)
