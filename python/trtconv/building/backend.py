"""The one TensorRT of this process, with our plugins loaded into it."""

import ctypes
import importlib
import importlib.util
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtconv import native
from trtconv.device import cuda
from trtconv.errors import Error, quoted
from trtconv.files import PathLike

MODULES = ("tensorrt", "tensorrt_rtx")
_log = logging.getLogger("trtconv.tensorrt")
_log.addHandler(logging.NullHandler())
_lock = threading.Lock()
_loaded: "Backend | None" = None


class Backend:
    def __init__(self, module_name: str) -> None:
        try:
            self.trt: Any = importlib.import_module(module_name)
        except (ImportError, OSError) as error:
            raise Error(f"{module_name} is installed, but cannot be loaded: {error}") from None
        self.is_rtx = module_name == "tensorrt_rtx"
        self.major = int(self.trt.__version__.split(".")[0])
        self.name = f"TensorRT{'-RTX' if self.is_rtx else ''} {self.trt.__version__}"
        if self.major not in ((1,) if self.is_rtx else (8, 10, 11)):
            raise Error(f"{self.name} is not supported. Install TensorRT 8.5, 8.6, 10 or 11, or TensorRT-RTX 1.")
        self.is_8 = self.major == 8
        self.adapter = "trtconv_rtx" if self.is_rtx else f"trtconv_trt{self.major}"
        self._errors: deque[tuple[int, str]] = deque(maxlen=64)
        self.logger = self._make_logger()
        if self.is_rtx:
            native.open_library(native.library_path("trtconv_rtx_alias"))
        else:
            self.trt.init_libnvinfer_plugins(self.logger, "")
        library = native.open_library(native.library_path(self.adapter))
        library.trtconv_register_plugins.restype = ctypes.c_char_p
        if refusal := library.trtconv_register_plugins():
            raise Error(f"{refusal.decode()}.")
        self._foreign_libraries: set[Path] = set()

    def _make_logger(self) -> Any:
        errors, severities = self._errors, self.trt.ILogger.Severity

        def log(_: Any, severity: Any, message: str) -> None:
            if int(severity) <= int(severities.ERROR):
                errors.append((threading.get_ident(), message.strip()))
            _log.log(logging.WARNING if int(severity) <= int(severities.WARNING) else logging.DEBUG, "%s", message)

        return type("Logger", (self.trt.ILogger,), {"log": log})()

    def take_errors(self) -> str:
        """TensorRT's complaints since the last call. Our plugins' and this thread's come before others."""
        entries = [self._errors.popleft() for _ in range(len(self._errors))]
        messages = [text for thread, text in entries if thread == threading.get_ident()] or [
            text for _, text in entries
        ]
        messages = [text for text in messages if "trtconv layer" in text] or messages
        return " ".join(text[:600] for text in list(dict.fromkeys(messages))[:3]) or "it gave no reason."

    def load_plugins(self, paths: Iterable[PathLike]) -> None:
        """Loads other people's plugin libraries, whichever way they register."""
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            file = Path(path).absolute()
            if file in self._foreign_libraries:
                continue
            if not file.is_file():
                raise Error(f"the plugin library {path} does not exist.")
            library, registry = native.open_library(file), self.trt.get_plugin_registry()
            if hasattr(registry, "load_library") and any(
                hasattr(library, name) for name in ("getCreators", "getPluginCreators")
            ):
                registry.load_library(str(file))  # It fails harmlessly if the library has registered itself.
                self.take_errors()
            self._foreign_libraries.add(file)

    def plugin_names(self) -> set[str]:
        registry = self.trt.get_plugin_registry()
        return {creator.name for creator in (registry.plugin_creator_list if self.is_8 else registry.all_creators)}


def installed_modules() -> list[str]:
    return [name for name in MODULES if importlib.util.find_spec(name)]


def _choose() -> str:
    if forced := os.environ.get("TRTCONV_TENSORRT"):
        if forced not in MODULES:
            raise Error(f"TRTCONV_TENSORRT is {forced!r}, but must be one of {quoted(MODULES)}.")
        return forced
    candidates = [name for name in MODULES if sys.modules.get(name)] or installed_modules()
    if not candidates:
        raise Error(
            "no TensorRT is installed. Run `pip install tensorrt`, or for an RTX GPU or none, "
            "`pip install tensorrt-rtx`."
        )
    return candidates[0] if cuda.has_gpu() else candidates[-1]  # Only TensorRT-RTX builds without a GPU.


def get_backend(plugin_libs: Iterable[PathLike] = ()) -> Backend:
    global _loaded
    with _lock:
        _loaded = _loaded or Backend(_choose())
        _loaded.load_plugins(plugin_libs)
        return _loaded
