"""Chooses between our plugin and TensorRT's own layer for each distinct 3D convolution, by timing both.

TensorRT 8 cannot cancel a build, and takes minutes over some layers. So a child process times them, under a cap.
"""

import contextlib
import hashlib
import json
import math
import os
import select
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

import trtconv
from trtconv import cache
from trtconv.building.backend import Backend
from trtconv.building.progress import progress_bar
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import PathLike, write_json
from trtconv.graph import edit, inference, nodes, pipeline
from trtconv.graph.fusing import blocks, conv3d_routing
from trtconv.graph.kinds import STORAGE
from trtconv.graph.pipeline import Settings
from trtconv.onnx_files.model_file import write_model
from trtconv.operators.spec import DOMAIN, Operator, Role
from trtconv.operators.volumetric import CONV, CONV_TRANSPOSE
from trtconv.scratch import scratch_folder
from trtconv.signature import Sizes

CACHE_VERSION = 1
WAYS = ("plugin", "native")
# TensorRT can fuse its own layer with neighbours that a single layer's time does not show.
_MARGIN = 0.9
# A pass takes at least a launch, and its bytes at the rate of the quickest memory.
_PASS_MICROSECONDS, _BYTES_PER_MICROSECOND = 3, 4e6
_START_SECONDS = 120


def by_timing(
    backend: Backend,
    model: ir.Model,
    precision: str,
    shapes: Mapping[str, Sizes],
    timing_cache: PathLike | None,
    verbose: bool,
) -> dict[str, bool]:
    """Whether each layer should be a plugin, by name. Layers that could not be timed are left to the rule."""
    if not any(edit.walk(model, "Conv", "ConvTranspose")) and not any(nodes.our_nodes(model, CONV, CONV_TRANSPOSE)):
        return {}
    trial = inference.at_shapes(model, shapes)
    pipeline.run(trial, pipeline.routing_passes("plugin"))
    machine = (cuda.Context.current().describe()[0], backend.name, trtconv.__version__, precision)
    layers: dict[str, list[tuple[ir.Node, Operator]]] = {}
    for node, operator in nodes.our_nodes(trial, CONV, CONV_TRANSPOSE):
        sizes = [edit.shape_of(value) for value in node.inputs]
        if all(isinstance(size, int) for size in sizes[0] or [None]):
            key = hashlib.sha256(
                repr((machine, operator.name, sizes, nodes.own_attributes(node))).encode()
            ).hexdigest()[:24]
            layers.setdefault(key, []).append((node, operator))

    times = _read_cache()
    if missing := {key: found[0] for key, found in layers.items() if key not in times}:
        with scratch_folder() as folder:
            for key, pair in _measure(backend, missing, precision, folder, timing_cache, verbose):
                times[key] = pair
                if pair[0] is not None:
                    _remember(key, pair)

    choices: dict[str, bool] = {}
    for key, found in layers.items():
        plugin, native = (math.inf if time is None else time for time in times[key])
        if min(plugin, native) < math.inf:
            wins = {
                node.name or "": plugin_wins(node, plugin, native, spared_microseconds(node, precision))
                for node, _ in found
            }
            choices |= wins
            for way in WAYS if verbose else ():
                if names := [name for name, is_plugin in wins.items() if WAYS[not is_plugin] == way]:
                    others = f" and {len(names) - 1} like it" * (len(names) > 1)
                    print(
                        f"{names[0]}{others}: {way} (plugin {_show(plugin)}, native {_show(native)})", file=sys.stderr
                    )
    return choices


def spared_microseconds(node: ir.Node, precision: str) -> float:
    """Of the passes that the layer takes on if it is a plugin."""
    size = STORAGE[precision].itemsize
    volumes = blocks.spared_passes(node) if size == 2 else []
    elements = (math.prod(side for side in volume.shape or () if isinstance(side, int)) for volume in volumes)
    return sum(_PASS_MICROSECONDS + size * count / _BYTES_PER_MICROSECOND for count in elements)


def plugin_wins(node: ir.Node, plugin: float, native: float, spared: float = 0) -> bool:
    """A time is infinite where there was no result."""
    if native == math.inf and node.attributes.get_int("group", 1) == 1:
        return conv3d_routing.rule_prefers_plugin(node)  # Such a layer can be slow to build, and still quick to run.
    return plugin < (native + spared if spared else _MARGIN * native)


def _show(microseconds: float) -> str:
    return "no result" if microseconds == math.inf else f"{microseconds:.1f} µs"


def _cache_path() -> Path:
    return cache.folder() / "conv3d.json"


def _read_cache() -> dict[str, list[float | None]]:
    try:
        stored = json.loads(_cache_path().read_text())
        pairs = stored["microseconds"].items() if stored["version"] == CACHE_VERSION else ()
        return {key: [float(plugin), native and float(native)] for key, (plugin, native) in pairs}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _remember(key: str, pair: list[float | None]) -> None:
    """After each layer, so that a build that is stopped keeps what it has measured."""
    with contextlib.suppress(Error, OSError):  # A cache that cannot be written only costs time.
        _cache_path().parent.mkdir(parents=True, exist_ok=True)
        write_json(_cache_path(), {"version": CACHE_VERSION, "microseconds": _read_cache() | {key: pair}})


def single_layer(node: ir.Node, operator: Operator, storage: ir.DataType) -> ir.Model:
    """A model of this node alone, with random weights, whose inputs and output have the engine's type."""
    graph = ir.Graph([], [], nodes=[], opset_imports={edit.STANDARD: 17, DOMAIN: 1}, name="layer")
    emit, generator, inputs = edit.Emitter(graph), np.random.default_rng(0), {}
    for port, value in zip(operator.inputs, node.inputs, strict=False):
        if value is not None and port.role == Role.FEATURES:
            inputs[port.name] = ir.Value(name=port.name, shape=value.shape, type=ir.TensorType(storage))
            graph.inputs.append(inputs[port.name])
        elif value is not None:
            inputs[port.name] = emit.constant(generator.random(edit.shape_of(value), np.float32) / 16, storage)
    (output,) = nodes.emit_node(emit, operator, **inputs, **nodes.own_attributes(node)).outputs
    output.name, output.type = "output", ir.TensorType(storage)
    graph.outputs.append(output)
    model = ir.Model(graph, ir_version=8)
    inference.infer(model)
    return model


def _measure(
    backend: Backend,
    layers: Mapping[str, tuple[ir.Node, Operator]],
    precision: str,
    folder: Path,
    timing_cache: PathLike | None,
    verbose: bool,
) -> Iterator[tuple[str, list[float | None]]]:
    files = []
    for key, (node, operator) in layers.items():
        for way in WAYS:
            model = single_layer(node, operator, STORAGE[precision])
            conv3d_routing.route_layers(model, way)
            inference.infer(model)
            pipeline.make_for_engine(model, Settings(precision, target=backend.target))
            files.append(folder / f"{key}.{way}.onnx")
            write_model(model, files[-1])
    cap = float(os.environ.get("TRTCONV_LAYER_SECONDS") or 30)
    results = time_files(files, timing_cache, cap, backend.trt.__name__, cuda.Context.current().ordinal())
    with progress_bar(verbose) as bar, contextlib.closing(results):
        for key in bar.track(layers, description="Timing 3D layers"):
            yield key, [next(results) for _ in WAYS]


def time_files(
    files: list[Path], timing_cache: PathLike | None, cap: float, tensorrt: str, gpu: int
) -> Generator[float | None, None, None]:
    """None for a file that fails, or takes more than `cap` seconds. A new child goes on with the rest."""
    remaining = list(files)
    while remaining:
        command = [
            sys.executable,
            "-m",
            "trtconv.building.layer_timer",
            str(gpu),
            str(timing_cache or ""),
            *map(str, remaining),
        ]
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(
                command, bufsize=0, stdout=subprocess.PIPE, stderr=log, env=os.environ | {"TRTCONV_TENSORRT": tensorrt}
            ) as child,
        ):
            try:
                started = _next_number(child, _START_SECONDS) is not None
                if not started:
                    log.seek(0)
                    cause = log.read().strip().rpartition("\n")[2] or "its process did not start"
                    warnings.warn(f"the 3D layers go by the rule, since timing them failed: {cause}", stacklevel=1)
                while remaining:
                    remaining.pop(0)
                    result = _next_number(child, cap) if started else None
                    yield result or None
                    if result is None and started:
                        break
            finally:
                child.kill()


def _next_number(child: "subprocess.Popen[bytes]", seconds: float) -> float | None:
    assert child.stdout is not None
    line = child.stdout.readline() if select.select([child.stdout], [], [], seconds)[0] else b""
    return float(line) if line.endswith(b"\n") else None
