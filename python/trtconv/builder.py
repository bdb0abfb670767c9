"""`build`: an ONNX file to a TensorRT engine."""

import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import onnx_ir as ir

from trtconv import converter, limits
from trtconv.building import conv_choice
from trtconv.building.backend import Backend, get_backend
from trtconv.building.plan import build_plan
from trtconv.device import cuda
from trtconv.errors import Error, located
from trtconv.files import PathLike, check_distinct, check_writable, write_bytes
from trtconv.graph import inference, nodes
from trtconv.graph.importing import axes
from trtconv.graph.lowering.deform_packs import pack_deformable_layers
from trtconv.graph.lowering.grouping import group_layers
from trtconv.graph.precision.rules import check_precision
from trtconv.graph.rows import capacities
from trtconv.precisions import PRECISIONS, float_precision
from trtconv.profiles import resolve_profiles
from trtconv.signature import Profile, format_shape, specs_of


def build(
    model: PathLike,
    engine: PathLike,
    precision: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    *,
    keep_fp32: Collection[str] = (),
    keep_float: Collection[str] = (),
    conv3d: str = "auto",
    capacity: capacities.Capacity | None = None,
    timing_cache: PathLike | None = None,
    plugin_libs: Iterable[PathLike] = (),
    progress: bool = True,
) -> None:
    """Builds an engine with the TensorRT that is installed.

    Args:
        precision: "fp32", "tf32", "fp16", "bf16", or "int8" for a file with Q/DQ pairs. The default is "fp32", or what
            the file was converted for.
        shapes: For each input with dynamic axes, its (smallest, usual, largest) shapes.
        keep_fp32: Layers or modules that stay in FP32.
        keep_float: Quantised layers or modules that run in FP16 instead of INT8.
        conv3d: Which 3D convolutions are plugins. With a GPU, "auto" times both ways for each distinct layer.
        capacity: The most rows that each strided sparse layer may give, or a dict of them by layer or module. The
            default is what the largest input can make, within a limit on memory. See `measure_capacity`.
        timing_cache: A file in which TensorRT keeps its timings from one build to the next.
        plugin_libs: Other people's plugin libraries, for nodes that are not ours.
        progress: Whether to draw a progress bar on a terminal, and to print the choice for each 3D layer.
    """
    if precision is not None:
        check_precision(precision)
    for destination in (engine, timing_cache):
        if destination is not None:
            check_writable(destination)
            check_distinct(model, destination)
    graph = converter.load_converted(model, conv3d, capacity)
    converter.choose_int8_layers(graph, precision, keep_fp32, keep_float)
    profiles = checked_profiles(graph, shapes)
    backend = get_backend(plugin_libs)
    if conv3d == "auto" and cuda.has_gpu() and nodes.PRECISION_KEY not in graph.metadata_props:
        usual = {name: profile[1] for name, profile in profiles.items()}
        floats = float_precision(precision or "fp32")
        if choices := conv_choice.by_timing(backend, graph, floats, usual, timing_cache, progress):
            converter.route_volumes(graph, choices)
    write_bytes(engine, compile_model(backend, graph, precision, profiles, keep_fp32, timing_cache, progress))


def checked_profiles(model: ir.Model, shapes: Mapping[str, Any] | None) -> dict[str, Profile]:
    profiles = resolve_profiles(shapes, specs_of(model.graph.inputs))
    for index in range(3) if profiles else ():
        point = {name: profile[index] for name, profile in profiles.items()}
        with located("with " + ", ".join(f"{name}:{format_shape(shape)}" for name, shape in point.items())):
            limits.check(limits.of_model(model), point)  # Sizes between the three are refused when they arrive.
            if nodes.PRECISION_KEY not in model.metadata_props:
                inference.at_shapes(model, point)
    return profiles


def compile_model(
    backend: Backend,
    model: ir.Model,
    precision: str | None,
    profiles: Mapping[str, Profile],
    keep_fp32: Collection[str] = (),
    timing_cache: PathLike | None = None,
    progress: bool = False,
) -> memoryview:
    """The serialised engine of a converted model, which is left as it is."""
    precision = precision or model.metadata_props.get(nodes.PRECISION_KEY, "fp32")
    check_precision(precision)
    if backend.is_8 and (first := PRECISIONS[float_precision(precision)].first_tensorrt) > 8:
        raise Error(f"{backend.name} has no {precision.upper()}. Use fp16, or TensorRT {first} or later.")
    prepared = model.clone()
    for line in capacities.choose_capacities(prepared, profiles):
        if progress:
            print(line, file=sys.stderr)
    converter.prepare(prepared, precision, keep_fp32, target=backend.target)
    axes.unname_unequal_axes(prepared, profiles)
    group_layers(prepared)
    pack_deformable_layers(prepared)
    return build_plan(backend, prepared, profiles, timing_cache, progress)
