"""The commands that deploy a model: serve and package."""

from pathlib import Path
from typing import Annotated

import typer

from trtconv.cli import options
from trtconv.errors import import_extra
from trtconv.packaging import repository
from trtconv.packaging.contents import BuildOptions
from trtconv.runtime.loading import load_runnable
from trtconv.serving.settings import Settings

MaxBatch = Annotated[
    int, typer.Option(min=1, help="Says that the first axis is a batch, and joins requests up to so many rows.")
]


def serve(
    model: Annotated[Path, typer.Argument(help="An engine, or an ONNX file, which runs on the CPU.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = Settings.port,
    max_batch: MaxBatch = Settings.max_batch,
    workers: Annotated[int, typer.Option(min=1, max=4, help="Calls of the model at a time.")] = Settings.workers,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most requests to hold. More are answered 503.")
    ] = Settings.max_queue,
    max_request_bytes: Annotated[
        int, typer.Option(min=1, help="A larger request is answered 413.")
    ] = Settings.max_request_bytes,
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long accepted requests have after SIGTERM.")
    ] = Settings.drain_seconds,
    plugin_libs: options.PluginLibs = None,
) -> None:
    """Serve a model over HTTP with the KServe v2 protocol, which Triton's clients speak."""
    server = import_extra("trtconv.serving.server", "serve", "serving a model")
    settings = Settings(host, port, max_batch, workers, max_queue, max_request_bytes, drain_seconds)
    server.serve(load_runnable(model, plugin_libs or ()), model.stem, settings)


def package(
    model: Annotated[Path, typer.Argument(help="An ONNX file, from which the container builds, or an engine.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder that is new or empty.")],
    max_batch: MaxBatch = 1,
    image: Annotated[str, typer.Option(help="The Triton image to start from.")] = repository.DEFAULT_IMAGE,
    precision: options.Precision = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    keep_fp32: options.KeepFp32 = None,
    conv3d: options.Conv3d = "auto",
    capacity: options.Capacity = None,
    plugin_libs: options.PluginLibs = None,
) -> None:
    """Write a Triton model repository with the plugins, a start script, a Dockerfile and a Kubernetes manifest."""
    shapes = options.profiles(min_shapes, opt_shapes, max_shapes)
    build = BuildOptions(precision, shapes, tuple(keep_fp32 or ()), conv3d, capacity)
    advice = repository.write_package(model, output, build, max_batch, image, plugin_libs or ())
    print(f"Wrote {output}\n\n{advice}")
