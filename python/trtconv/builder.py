"""`build`: an ONNX file to a TensorRT engine."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtconv.building import conv_choice
from trtconv.building.backend import get_backend
from trtconv.building.builder_settings import BuilderSettings
from trtconv.building.compiling import compile_model
from trtconv.checking import references
from trtconv.checking.engine_check import CheckReport, EngineCheck, not_checked
from trtconv.checking.references import References
from trtconv.converter import with_profiles
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import PathLike, check_writable, sparing_inputs, write_bytes
from trtconv.graph import nodes, pipeline
from trtconv.graph.pipeline import Settings
from trtconv.graph.rows import capacities
from trtconv.independence.proof import obstacle_within
from trtconv.inputs import Sources
from trtconv.onnx_files.model_file import load_model
from trtconv.precisions import float_precision
from trtconv.profiles import Ranges
from trtconv.runtime.engine import Engine
from trtconv.signature import Profile


def build(
    model: PathLike,
    engine: PathLike,
    precision: str | None = None,
    shapes: Ranges | None = None,
    *,
    keep_fp32: Collection[str] = (),
    keep_float: Collection[str] = (),
    conv3d: str = "auto",
    capacity: capacities.Capacity | None = None,
    fp16_io: bool = False,
    workspace: int | str | None = None,
    optimization_level: int | None = None,
    version_compatible: bool = False,
    hardware_compatibility: str | None = None,
    check: bool = True,
    inputs: Sources | None = None,
    expected: Sources | None = None,
    timing_cache: PathLike | None = None,
    plugin_libs: Iterable[PathLike] = (),
    progress: bool = True,
) -> CheckReport:
    """Builds an engine with the TensorRT that is installed. With a GPU it runs the engine before it writes it.

    Args:
        precision: "fp32", "tf32", "fp16", "bf16", or "int8" for a file with Q/DQ pairs. The default is "fp32", or what
            the file was converted for.
        shapes: For each input with dynamic axes, its (smallest, usual, largest) shapes. A list of such dicts gives
            the engine several optimization profiles.
        keep_fp32: Layers or modules that stay in FP32.
        keep_float: Quantised layers or modules that run in FP16 instead of INT8.
        conv3d: Which 3D convolutions are plugins. With a GPU, "auto" times both ways for each distinct layer.
        capacity: The most rows that each strided sparse layer may give, or a dict of them by layer or module. The
            default is what the largest input can make, within a limit on memory. See `measure_capacity`.
            A name may also be that of a selection, such as a NonZero.
        fp16_io: Makes FP16 of the inputs and outputs whose layers are in FP16.
        workspace: The most scratch memory that a layer may use, in bytes or as "512M" or "2G".
        optimization_level: From 0, the quickest build, to 5, the longest search.
        version_compatible: Lets later TensorRTs run the engine. It is refused for a model with plugins.
        hardware_compatibility: Lets other GPUs run the engine: "ampere-plus" or "same-compute-capability".
        check: Whether to run the engine. A gross fault is then an Error, and an earlier engine stays.
        inputs: What to run it on, as for `compare`. The default is the example that the export kept.
        expected: For each of the inputs, the right outputs. The default is ONNX Runtime's, if it can run the model.
        timing_cache: A file in which TensorRT keeps its timings from one build to the next. The default is one in
            the user's cache folder.
        plugin_libs: Other people's plugin libraries, for nodes that are not ours.
        progress: Whether to draw a progress bar on a terminal, and to print what was chosen and checked.
    """
    settings = Settings(precision, keep_fp32, keep_float, conv3d, capacity, fp16_io=fp16_io)
    builder = BuilderSettings(workspace, optimization_level, version_compatible, hardware_compatibility)
    checking = Checking(check, inputs, expected)
    report = write_engine(model, engine, settings, shapes, builder, checking, timing_cache, plugin_libs, progress)
    if progress:
        print(report.summary, file=sys.stderr)
    return report


@dataclass(frozen=True)
class Checking:
    """What `build` is told about its check."""

    wanted: bool = True
    inputs: Sources | None = None
    expected: Sources | None = None

    def __post_init__(self) -> None:
        if self.expected is not None and self.inputs is None:
            raise Error("expected outputs need the inputs that they belong to. Give --inputs or --loader too.")

    def references(
        self, path: PathLike, model: ir.Model, profiles: Sequence[Mapping[str, Profile]]
    ) -> References | CheckReport:
        """What to run the engine on, or why it will not be run."""
        if not self.wanted:
            return not_checked("--no-check (check=False) was given")
        given = None if self.inputs is None else references.of_inputs(self.inputs, self.expected, model, profiles)
        if not cuda.has_gpu():
            return not_checked("there is no GPU to run it on")
        try:
            return given or references.of_example(path, model, profiles)
        except Error as reason:
            return not_checked(f"{reason}. Give --inputs to check it")


@sparing_inputs()
def write_engine(
    model: PathLike,
    engine: PathLike,
    settings: Settings,
    shapes: Ranges | None,
    builder: BuilderSettings,
    checking: Checking,
    timing_cache: PathLike | None,
    plugin_libs: Iterable[PathLike],
    progress: bool,
) -> CheckReport:
    """`build`, which leaves its last line to the caller."""
    check_writable(engine, timing_cache)
    graph = load_model(model)
    pipeline.make_portable(graph, settings)
    settings = with_profiles(settings, graph, shapes)
    backend, obstacle = get_backend(plugin_libs), obstacle_within(graph, settings.profiles)
    builder.require_in(backend)
    settled, found = nodes.precision_of(graph), checking.references(model, graph, settings.each_profile)
    precision = settings.precision or settled or "fp32"
    if settings.conv3d == "auto" and cuda.has_gpu() and not settled:
        usual = {name: profile[1] for name, profile in settings.profiles.items()}
        if choices := conv_choice.by_timing(backend, graph, float_precision(precision), usual, timing_cache, progress):
            pipeline.run(graph, pipeline.routing_passes(choices))
    plan = compile_model(backend, graph, settings, timing_cache, progress, obstacle, builder)

    def in_fp32() -> Engine:
        if progress:
            print("Building an FP32 engine too, to tell a fault from rounding.", file=sys.stderr)
        exact = replace(settings, precision="fp32", keep_fp32=(), keep_float=(), fp16_io=False)
        return _loaded(compile_model(backend, graph, exact, timing_cache, builder=builder))

    if isinstance(found, References):
        found = EngineCheck(model, precision, found).run(lambda: _loaded(plan), in_fp32)
    write_bytes(engine, plan)
    return found


def _loaded(plan: memoryview) -> Engine:
    return Engine(plan, contexts=1, cuda_graphs=False)
