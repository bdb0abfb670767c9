"""Opens either kind of file that `run` and `serve` take."""

from collections.abc import Iterable
from pathlib import Path

from trtconv.converter import load_converted
from trtconv.files import PathLike, read_bytes
from trtconv.runtime.cpu import CpuModel
from trtconv.runtime.engine import Engine

Runnable = Engine | CpuModel


def is_onnx(path: PathLike) -> bool:
    """An ONNX file starts with its first field, and an engine with four letters."""
    start = read_bytes(path, 64)
    return start.startswith(b"\x08") or (Path(path).suffix.lower() == ".onnx" and start[1:4] != b"trt")


def load_runnable(path: PathLike, plugin_libs: Iterable[PathLike] = ()) -> Runnable:
    return CpuModel(load_converted(path)) if is_onnx(path) else Engine(path, plugin_libs=plugin_libs)
