"""What a package holds of its model: an engine as it is, or an ONNX file that is ready for `trtexec`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtconv import limits
from trtconv.building.backend import get_backend
from trtconv.building.builder_settings import BuilderSettings
from trtconv.building.network import missing_plugins
from trtconv.converter import with_profiles
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import read_bytes
from trtconv.graph import canonicalize, edit, inference, nodes, pipeline
from trtconv.graph.pipeline import Settings
from trtconv.independence import mark
from trtconv.independence.proof import obstacle_within, refuse_batching
from trtconv.onnx_files.model_file import load_model
from trtconv.packaging import images
from trtconv.runtime.engine import Engine
from trtconv.signature import NEXT_SUFFIX, STATE_SUFFIX, Profile, TensorSpec, format_shape, specs_of

Specs = dict[str, TensorSpec]


@dataclass(frozen=True)
class Contents:
    inputs: Specs  # Both are empty if they are left for Triton to read from the plan.
    outputs: Specs
    requirement: str  # What the image and the GPU must be, as a sentence.
    graph: ir.Model | None = None
    trtexec_flags: tuple[str, ...] = ()
    release: str | None = None  # Of the TensorRT that built an engine.
    shape_limits: tuple[limits.Limit, ...] = ()
    profiles: Sequence[Mapping[str, Profile]] = ()


def of_onnx(
    path: Path, options: Settings, builder: BuilderSettings, plugin_libs: Sequence[Path], max_batch: int
) -> Contents:
    graph = load_model(path)
    pipeline.make_portable(graph, options)
    if missing := missing_plugins(graph, lambda _: bool(plugin_libs)):
        raise Error("\n\n".join(missing))
    options = with_profiles(options, graph, options.several_profiles or options.profiles)
    profiles = options.profiles
    if max_batch > 1:
        refuse_batching(obstacle_within(graph, profiles))
    settled = nodes.precision_of(graph)
    pipeline.run(graph, pipeline.capacity_passes(options, bool(settled)))
    _give_scalars_an_axis(graph)
    inputs = {name: _narrowed(spec, profiles.get(name)) for name, spec in specs_of(graph.graph.inputs).items()}
    outputs = specs_of(graph.graph.outputs) if settled else _outputs_within(graph, profiles)
    precision = options.precision or settled or "fp32"
    pipeline.make_for_engine(graph, replace(options, precision=precision))
    builder.require_for(graph)
    typed = specs_of((*graph.graph.inputs, *graph.graph.outputs))
    inputs, outputs = (
        {name: replace(spec, dtype=typed[name].dtype) for name, spec in specs.items()} for specs in (inputs, outputs)
    )
    flags = builder.trtexec_flags() + ([] if precision == "tf32" else ["--noTF32"])
    for number, profile in enumerate(options.each_profile if profiles else ()):
        flags += [f"--profile={number}"] * bool(options.several_profiles)
        for index, option in enumerate(("minShapes", "optShapes", "maxShapes")):
            shapes = (f"{_for_trtexec(name)}:{format_shape(three[index])}" for name, three in profile.items())
            flags.append(f"--{option}={','.join(shapes)}")
    requirement = "The container builds the engine when it first starts. Its image must have TensorRT 10 or 11."
    return Contents(
        inputs, outputs, requirement, graph, tuple(flags), None, limits.of_model(graph), options.each_profile
    )


def _give_scalars_an_axis(model: ir.Model) -> None:
    """Triton has no tensors without axes, so the engine takes and gives them with the shape [1]."""
    graph = model.graph
    for value in graph.inputs:
        if edit.shape_of(value) == ():
            uses, value.shape = list(value.uses()), ir.Shape([1])
            scalar = edit.Emitter(graph[0] if len(graph) else graph)("Reshape", value, np.zeros(0, np.int64))
            scalar.shape = ir.Shape([])
            for node, index in uses:
                node.replace_input_with(index, scalar)
    for index, value in enumerate(list(graph.outputs)):
        if edit.shape_of(value) == ():
            graph.outputs[index] = vector = edit.Emitter(graph)("Reshape", value, [1])
            vector.name, value.name, vector.shape = value.name, f"{value.name}/scalar", ir.Shape([1])
    canonicalize.finish(model)


def _for_trtexec(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def _common_shape(smallest: Sequence[int], largest: Sequence[int]) -> tuple[int, ...]:
    """TensorRT fixes an axis that its profile gives one size, and Triton wants the configuration to agree."""
    return tuple(low if low == high else -1 for low, high in zip(smallest, largest, strict=True))


def _narrowed(spec: TensorSpec, profile: Profile | None) -> TensorSpec:
    return replace(spec, shape=_common_shape(profile[0], profile[2]), profile=profile) if profile else spec


def _outputs_within(graph: ir.Model, profiles: Mapping[str, Profile]) -> Specs:
    outputs = specs_of(graph.graph.outputs)
    smallest, largest = (
        specs_of(inference.at_shapes(graph, {name: shapes[end] for name, shapes in profiles.items()}).graph.outputs)
        for end in (0, 2)
    )
    for name, spec in outputs.items():
        low, high = smallest[name].shape, largest[name].shape
        if low is not None and high is not None and len(low) == len(high):
            outputs[name] = replace(spec, shape=_common_shape(low, high))
    return outputs


def of_engine(
    path: Path, options: Settings, builder: BuilderSettings, plugin_libs: Sequence[Path], max_batch: int
) -> Contents:
    header = read_bytes(path, images.HEADER_BYTES)
    if header[1:4] != b"trt":
        raise Error(f"{path} is neither an ONNX file nor a TensorRT engine.")
    if options != Settings() or builder != BuilderSettings():
        raise Error(f"{path} is built already, so it takes no precision, shapes or other options of a build.")
    if max_batch > 1:
        refuse_batching(mark.obstacle_in(read_bytes(path)))
    rule = "The image must have the very TensorRT that built the engine (see --image), and the GPU must be of its kind"
    if header[24:25] == b"\x01" and header.startswith(b"vtrt"):  # Its major version, where others have 8 or more.
        raise Error("Triton does not run the engines of TensorRT-RTX. Package the ONNX file.")
    if not cuda.has_gpu():
        if all(suffix.encode() in read_bytes(path) for suffix in (STATE_SUFFIX, NEXT_SUFFIX)):
            raise Error(f"{path} has state, whose shapes can be read only with a GPU. Package the ONNX file.")
        requirement = f"{rule}. No GPU was at hand to load the engine, so Triton reads its tensors from it."
        return Contents({}, {}, requirement, release=images.release_of(header))
    backend, engine = get_backend(plugin_libs), Engine(path, plugin_libs=plugin_libs)
    requirement = f"{rule}: {backend.name}, {cuda.Context.current().describe()[0]}."
    release = ".".join(backend.trt.__version__.split(".")[:3])
    return Contents(
        engine.inputs,
        engine.outputs,
        requirement,
        release=release,
        shape_limits=engine.limits,
        profiles=engine.profiles,
    )
