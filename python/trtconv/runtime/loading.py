"""Opens either kind of file that `run` and `serve` take."""

from collections.abc import Iterable
from pathlib import Path

from trtconv.converter import load_converted
from trtconv.files import PathLike, kind_of, read_bytes
from trtconv.runtime.cpu import CpuModel
from trtconv.runtime.engine import Engine

Runnable = Engine | CpuModel


def is_onnx(path: PathLike) -> bool:
    kind = kind_of(read_bytes(path, 16))
    return kind == "onnx" or (kind != "engine" and Path(path).suffix.lower() == ".onnx")


def load_runnable(path: PathLike, plugin_libs: Iterable[PathLike] = ()) -> Runnable:
    return CpuModel(load_converted(path)) if is_onnx(path) else Engine(path, plugin_libs=plugin_libs)
