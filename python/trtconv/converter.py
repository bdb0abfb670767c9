"""`convert`: any ONNX file to one with our nodes."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtconv import limits, state
from trtconv.errors import Error, located
from trtconv.files import PathLike, allow_rewriting, check_writable, same_file, sparing_inputs
from trtconv.graph import canonicalize, inference, nodes, pipeline
from trtconv.graph.importing import cutting
from trtconv.graph.lowering.quirks import ANY, TRT8
from trtconv.graph.pipeline import Settings
from trtconv.graph.rows import capacities
from trtconv.graph.standard import to_standard
from trtconv.onnx_files.model_file import load_model, save_model, set_domain
from trtconv.operators.spec import DOMAIN
from trtconv.profiles import Ranges, resolve_profiles, spanning
from trtconv.signature import Profile, format_shape, specs_of


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    precision: str | None = None,
    shapes: Ranges | None = None,
    keep_fp32: Collection[str] = (),
    keep_float: Collection[str] = (),
    conv3d: str = "auto",
    capacity: capacities.Capacity | None = None,
    outputs: Sequence[str] = (),
    standard: bool = False,
    tensorrt8: bool = False,
    pointwise: str | None = None,
    domain: str = DOMAIN,
) -> None:
    """Rewrites other tools' nodes as ours, and folds their neighbours into them.

    Args:
        precision: Writes the copy that an engine of this precision is built from, for `trtexec`. Without it, the file
            serves every precision.
        shapes: With a precision, the engine's profile, as for `build`. Capacities are then chosen for it.
        keep_fp32: Layers or modules that stay in FP32 at that precision.
        keep_float: Quantised layers or modules that run in FP16 instead of INT8.
        conv3d: Which 3D convolutions are plugins: "auto" by a rule from their shapes, "plugin", "native" or "keep".
        capacity: The most rows that each strided sparse layer may give, or a dict of them by layer or module. The
            default is what the largest input can make, within a limit on memory. See `measure_capacity`.
            A name may also be that of a selection, such as a NonZero.
        outputs: Tensors or layers at which to end the graph.
        standard: Goes the other way, and writes our nodes as standard ONNX.
        tensorrt8: Also rewrites what TensorRT 8 cannot parse.
        pointwise: How a libspconv file holds the weights of 1x1x1 layers: "inputs-first" or "outputs-first".
        domain: The ONNX domain of our nodes. ONNX Runtime's TensorRT provider needs "trt.plugins".
    """
    target = TRT8 if tensorrt8 else ANY
    settings = Settings(precision, keep_fp32, keep_float, conv3d, capacity, pointwise=pointwise, target=target)
    convert_model(source, destination, settings, shapes, outputs, standard, domain)


@sparing_inputs()
def convert_model(
    source: PathLike,
    destination: PathLike,
    settings: Settings,
    shapes: Ranges | None,
    outputs: Sequence[str],
    standard: bool,
    domain: str,
) -> ir.Model:
    """`convert`, which also gives the model that it wrote."""
    precision, tensorrt8 = settings.precision, settings.target == TRT8
    if shapes and precision is None:
        raise Error("shapes can be given only together with a precision.")
    if settings.keep_fp32 and precision is None:
        raise Error("layers can be kept in FP32 only together with a precision.")
    if standard and (precision or tensorrt8):
        raise Error("a standard file is for other runtimes, so it takes no precision and is not for TensorRT 8.")
    if not re.fullmatch(r"[A-Za-z][\w.-]*", domain, re.ASCII) or domain.startswith("ai.onnx"):
        raise Error(f"the domain is {domain!r}, but must be a name other than ONNX's own, such as 'trt.plugins'.")
    if same_file(source, destination):
        if precision or settings.keep_float or settings.pointwise or outputs or standard or tensorrt8:
            raise Error(f"{source} could not be had back from the output that would replace it. Name another file.")
        allow_rewriting(source)
    check_writable(destination)
    model = load_model(source)
    if outputs:
        nodes.require_portable(model)
        canonicalize.normalise(model, keep_unused=True)
        cutting.cut_at(model, [outputs] if isinstance(outputs, str) else outputs)
    pipeline.make_portable(model, replace(settings, conv3d="keep") if standard else settings)
    if standard:
        make_standard(model)
    elif precision or tensorrt8 or nodes.precision_of(model):
        pipeline.make_for_engine(model, with_profiles(settings, model, shapes) if shapes else settings)
    set_domain(model, domain)
    save_model(model, destination)
    set_domain(model, DOMAIN)
    return model


def load_converted(path: PathLike, conv3d: str = "keep", capacity: capacities.Capacity | None = None) -> ir.Model:
    """The portable form of a file."""
    model = load_model(path)
    pipeline.make_portable(model, Settings(conv3d=conv3d, capacity=capacity))
    return model


def with_profiles(settings: Settings, model: ir.Model, shapes: Ranges | None) -> Settings:
    """All the profiles of an engine share one graph, which is prepared for every size between them."""
    is_list = isinstance(shapes, list | tuple) and all(isinstance(each, Mapping) for each in shapes)
    given: Any = (shapes or [None]) if is_list else [shapes]
    several: list[dict[str, Profile]] = []
    for number, each in enumerate(given, 1):
        with located(f"in profile {number} of {len(given)}") if len(given) > 1 else nullcontext():
            if (profile := checked_profiles(model, each)) not in several:
                several.append(profile)
    if len(several) == 1:
        return replace(settings, profiles=several[0], several_profiles=())
    with located("the profiles of one engine must also allow their smallest and their largest sizes together"):
        return replace(settings, profiles=checked_profiles(model, spanning(several)), several_profiles=several)


def checked_profiles(model: ir.Model, shapes: Any) -> dict[str, Profile]:
    inputs = specs_of(model.graph.inputs)
    states = state.find(inputs, specs_of(model.graph.outputs), limits.of_model(model))
    following = {each.input: each for each in states if None not in each.sizes and each.input not in (shapes or ())}
    profiles = resolve_profiles(shapes, {name: spec for name, spec in inputs.items() if name not in following})
    profiles |= state.profiles(following.values(), inputs, profiles)
    for index in range(3) if profiles else ():
        point = {name: profile[index] for name, profile in profiles.items()}
        with located("with " + ", ".join(f"{name}:{format_shape(shape)}" for name, shape in point.items())):
            limits.check(limits.of_model(model), point)  # Sizes between the three are refused when they arrive.
            if not nodes.precision_of(model):
                inference.at_shapes(model, point)
    return profiles


def make_standard(model: ir.Model) -> None:
    nodes.require_portable(model)
    canonicalize.raise_opset(model, to_standard.OPSET)
    inference.infer(model)
    to_standard.expand_all(model)
    canonicalize.finish(model)
    inference.infer(model)
