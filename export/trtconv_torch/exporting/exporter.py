"""`export`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trtconv import converter
from trtconv.errors import Error
from trtconv.files import PathLike, check_writable
from trtconv.graph import inference
from trtconv.graph.fusing.conv3d_routing import check_mode
from trtconv.graph.model_file import save_model
from trtconv_torch.exporting import capture, patching, translation
from trtconv_torch.exporting.flat import FlatModel


def export(
    model: nn.Module,
    args: Any,
    path: PathLike,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    conv3d: str = "auto",
    follow_example: bool = False,
) -> None:
    """Writes the model, as it is in eval mode, to an ONNX file with our nodes. The model is left unchanged.

    Args:
        args: A tuple of example arguments, a single tensor, or a dict of keyword arguments.
        dynamic_shapes: By input, its dynamic axes: {"x": {0: "batch"}}, {"x": [0, 2, 3]}, or what torch.export takes.
        input_names: The default is the names of forward's parameters.
        output_names: The default is the keys of a returned dict, or "output", or "output_0" and so on.
        kwargs: Example keyword arguments.
        conv3d: Which 3D convolutions become plugins: "auto" by a rule from their shapes, "plugin" or "native".
        follow_example: Where Python branches on a tensor's value, take the example's branch instead of refusing.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    check_writable(path)
    check_mode(conv3d)
    while isinstance(model, patching.WRAPPERS):
        model = model.module
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    flat = FlatModel(model, args if isinstance(args, tuple | list) else (args,), kwargs or {})
    inputs = _names("input", input_names, flat.input_names)
    axes = flat.dynamic_axes(dynamic_shapes, inputs)
    if follow_example:
        with patching.exportable(model), capture.quiet():
            patching.copy_buffers(model)
            capture.run_example(flat)
    with patching.exportable(model), capture.quiet():
        program = capture.capture(flat, axes)
        try:
            graph = translation.to_onnx(program)
        except torch.onnx.OnnxExporterError as error:
            raise Error(f"PyTorch cannot write the model as ONNX: {_root_cause(error)}") from None
    translation.name_ports(graph, inputs, _names("output", output_names, flat.output_names), axes)
    converter.rewrite(graph, conv3d)
    if any(axes):
        inference.at_shapes(graph, {name: example.shape for name, example in zip(inputs, flat.examples, strict=True)})
    save_model(graph, path)


def _names(kind: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or defaults)
    if len(names) != len(defaults):
        raise Error(
            f"{kind}_names has {len(names)} names, but the model has {len(defaults)} {kind} tensors: {defaults}."
        )
    return names


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().split("\n")[0][:400]
