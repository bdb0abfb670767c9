"""`trtconv bench`."""

from pathlib import Path
from typing import Annotated

import typer

from trtconv.cli import options
from trtconv.cli.tables import print_table
from trtconv.errors import Error
from trtconv.files import check_writable, write_json


def bench(
    engine: Annotated[Path, typer.Argument(help="An engine.")],
    inputs: options.InputFiles = None,
    loader: options.Loader = None,
    sequence: options.Sequence = False,
    shapes: Annotated[
        list[str] | None, typer.Option(metavar="NAME:1x3x256x256,...", help="The default is the usual shapes.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long each measurement takes.")] = 1.0,
    json: options.Json = None,
    plugin_libs: options.PluginLibs = None,
) -> None:
    """Measure an engine's latency and throughput, with and without copies, its memory, and where its time goes.

    It runs on the first of the inputs, or without any on random floats and zero integers. Of a sequence it takes the
    last frame.
    """
    from trtconv.profiles import parse_shapes
    from trtconv.runtime import measure
    from trtconv.runtime.engine import Engine
    from trtconv.runtime.loading import is_onnx

    check_writable(json)
    if is_onnx(engine):
        raise Error(f"{engine} is an ONNX file. Make an engine of it with `trtconv build`.")
    sources = options.optional_inputs(inputs, loader)
    loaded = Engine(engine, plugin_libs=plugin_libs or ())
    item = measure.input_to_time(loaded, sources, parse_shapes(shapes or ()), sequence)
    report = measure.benchmark(loaded, item.arrays, seconds)
    print(f"{report['gpu']}, {report['tensorrt']}, on {item.name}")
    keys = ("p50_ms", "p90_ms", "p99_ms", "calls_per_second")
    rows = [
        (kind.replace("_", " "), *(_figure(report[kind][key]) for key in keys)) for kind in ("on_device", "with_copies")
    ]
    print_table(("", "p50 ms", "p90 ms", "p99 ms", "calls/s"), rows)
    kinds = {"plugin": "plugins", "reformat": "reformats and copies", "other": "TensorRT's other layers"}
    print_table(("layers", "share of the time"), [(kinds[kind], f"{x:.0%}") for kind, x in report["shares"].items()])
    print(f"A context takes {report['context_bytes'] / 2**20:.1f} MiB of GPU memory for activations and workspace.")
    slowest = sorted(report["layers"], key=lambda layer: -layer["ms"])[:15]
    print_table(
        ("slowest layers, each timed alone", "ms"), [(layer["name"][:100], f"{layer['ms']:.4f}") for layer in slowest]
    )
    times = {layer["name"]: f"{layer['ms']:.4f}" for layer in report["layers"]}
    rows = [(name[:100], times.get(name, ""), ", ".join(kernels)) for name, kernels in report["kernels"].items()]
    print_table(("trtconv's layers", "ms", "kernel"), rows)
    if json:
        write_json(json, report)


def _figure(number: float) -> str:
    return f"{number:.4g}" if number < 1000 else f"{number:.0f}"
