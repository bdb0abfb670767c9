"""Exports deformable layers with the TorchScript exporter, for models that are pinned to an old PyTorch.

Copy this one file into the model's environment. It needs Python 3.8, PyTorch 1.9 or later, and nothing else.

    import trtconv_legacy
    trtconv_legacy.export(model, (x,), "theirs.onnx", input_names=["x"])

It writes mmcv's and mmdeploy's nodes, which `trtconv convert` and `trtconv build` read on any machine.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import linecache
import os
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any, Callable, Collection, Iterator  # noqa: UP035
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx import symbolic_helper

OPSET = 13


def _pair(value: Any) -> list[int]:
    return [int(item) for item in value] if isinstance(value, (tuple, list)) else [int(value)] * 2


def _read_at(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Interpolates [N, C, H, W] at positions [N, h, w] in pixels, with zero outside."""
    grid = torch.stack([(2 * x + 1) / maps.shape[3] - 1, (2 * y + 1) / maps.shape[2] - 1], -1)
    return functional.grid_sample(maps.float(), grid.float(), align_corners=False)


def _origins(sizes: Any, stride: Any, padding: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(sizes[axis], device=like.device) * stride[axis] - padding[axis] for axis in (0, 1))
    return rows[:, None], columns


def _typed(output: Any, like: Any, *sizes: int | None) -> Any:
    """The exporter needs the rank and the channels for the layers that follow a node which it does not know."""
    if hasattr(like.type(), "with_sizes"):
        output.setType(like.type().with_sizes(list(sizes)))
    return output


def _size(value: Any, axis: int) -> int | None:
    return symbolic_helper._get_tensor_dim_size(value, axis)


def _untraced(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Later exporters trace a function's body too, and can fail on it even though its `symbolic` replaces it."""

    @functools.wraps(forward)
    def run(*arguments: Any) -> Tensor:
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return forward(*arguments)
        finally:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

    return run


# Each class has an operator's `forward` in plain PyTorch, since no compiled extension may be there, and its node.


class _ModulatedConv(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(
        _: Any,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        *_rest: Any,
    ) -> Tensor:
        height, width = map(int, weight.shape[2:])
        sizes, (step_y, step_x) = offset.shape[2:], _pair(dilation)
        offset = offset.reshape(-1, height, width, 2, *sizes).float()
        maps = input.reshape(offset.shape[0], -1, *input.shape[2:])
        rows, columns = _origins(sizes, _pair(stride), _pair(padding), input)
        groups = int(input.shape[1]) // int(weight.shape[1])
        sums = offset.new_zeros(()) if bias is None else bias.float()[:, None, None]
        for u, v in itertools.product(range(height), range(width)):
            samples = _read_at(maps, rows + u * step_y + offset[:, u, v, 0], columns + v * step_x + offset[:, u, v, 1])
            if mask is not None:
                samples = samples * mask.reshape(-1, height, width, 1, *sizes)[:, u, v]
            tap = weight[:, :, u, v, None, None].float()
            sums = sums + functional.conv2d(samples.reshape(*input.shape[:2], *sizes), tap, groups=groups)
        return sums.to(input.dtype)

    @staticmethod
    def symbolic(
        g: Any,
        input: Any,
        offset: Any,
        mask: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        offset_groups: int = 1,
        *_rest: Any,
    ) -> Any:
        output = g.op(
            "mmcv::MMCVDeformConv2d" if mask is None else "mmcv::MMCVModulatedDeformConv2d",
            *(value for value in (input, offset, mask, weight, bias) if value is not None),
            stride_i=_pair(stride),
            padding_i=_pair(padding),
            dilation_i=_pair(dilation),
            groups_i=groups,
            deform_groups_i=offset_groups,
        )
        return _typed(output, input, _size(offset, 0), _size(weight, 0), _size(offset, 2), _size(offset, 3))


class _Conv(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(_: Any, input: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        return _ModulatedConv.forward(None, input, offset, None, weight, None, *settings)

    @staticmethod
    def symbolic(g: Any, input: Any, offset: Any, weight: Any, *settings: Any) -> Any:
        return _ModulatedConv.symbolic(g, input, offset, None, weight, None, *settings)


class _DCNv2(_ModulatedConv):
    """It has no `groups` among its arguments."""

    @staticmethod
    def symbolic(g: Any, *arguments: Any) -> Any:
        return _ModulatedConv.symbolic(g, *arguments[:8], 1, *arguments[8:])


class _DCNv3(torch.autograd.Function):
    """The settings are four pairs for the window, the groups, their channels, the scale, a step and remove_center."""

    @staticmethod
    @_untraced
    def forward(_: Any, input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> Tensor:
        kernel, stride, padding, dilation = (settings[start : start + 2] for start in range(0, 8, 2))
        groups, scale = settings[8], settings[10]
        taps = [(u, v) for v in range(kernel[1]) for u in range(kernel[0])]
        if len(settings) > 12 and settings[12]:
            del taps[len(taps) // 2]
        maps, offset, mask = (
            part.reshape(*part.shape[:3], groups, -1).permute(0, 3, 4, 1, 2).flatten(0, 1).float()
            for part in (input, offset, mask)
        )
        origins = _origins(offset.shape[2:], stride, padding, input)
        centre = [dilation[axis] * (kernel[axis] - 1) // 2 for axis in (0, 1)]
        sums = maps.new_zeros(())
        for index, tap in enumerate(taps):
            moves = [tap[axis] * dilation[axis] - centre[axis] + offset[:, 2 * index + 1 - axis] for axis in (0, 1)]
            y, x = (origins[axis] + centre[axis] + moves[axis] * scale for axis in (0, 1))
            sums = sums + mask[:, index, None] * _read_at(maps, y, x)
        return sums.reshape(input.shape[0], -1, *sums.shape[2:]).permute(0, 2, 3, 1).contiguous().to(input.dtype)

    @staticmethod
    def symbolic(g: Any, input: Any, offset: Any, mask: Any, *settings: Any) -> Any:
        window = [f"{name}_{axis}_i" for name in ("kernel", "stride", "pad", "dilation") for axis in "hw"]
        return _sampling_node(g, "mmdeploy::TRTDCNv3", (input, offset, mask), window, "offset_scale_f", settings)


class _DCNv4(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(_: Any, input: Tensor, packed: Tensor, *settings: Any) -> Tensor:
        taps = settings[0] * settings[1] - bool(len(settings) > 12 and settings[12])
        parts = packed[..., : 3 * taps * settings[8]].reshape(*packed.shape[:3], settings[8], -1)
        return _DCNv3.forward(None, input, parts[..., : 2 * taps], parts[..., 2 * taps :], *settings)

    @staticmethod
    def symbolic(g: Any, input: Any, packed: Any, *settings: Any) -> Any:
        window = [f"{name}{axis}_i" for name in "kspd" for axis in "hw"]
        return _sampling_node(g, "custom_op::DCNv4_Plugin", (input, packed), window, "offscale_f", settings)


def _sampling_node(g: Any, node: str, inputs: tuple[Any, ...], window: list[str], scale: str, settings: Any) -> Any:
    attributes: dict[str, Any] = {name: int(settings[index]) for index, name in enumerate([*window, "group_i"])}
    attributes[scale] = float(settings[10])
    output = g.op(node, *inputs, remove_center_i=int(len(settings) > 12 and settings[12]), **attributes)
    return _typed(output, inputs[0], *(_size(inputs[1], axis) for axis in range(3)), settings[8] * settings[9])


class _Attention(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(
        _: Any, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, *_rest: Any
    ) -> Tensor:
        sums = value.new_zeros(())
        for level, (height, width) in enumerate(shapes.tolist()):
            start = int(starts[level])
            maps = value[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1)
            at, factors = (part[:, :, :, level].transpose(1, 2).flatten(0, 1) for part in (locations, weights))
            maps = maps.reshape(*maps.shape[:2], height, width)
            sums = sums + (_read_at(maps, at[..., 1] * height - 0.5, at[..., 0] * width - 0.5) * factors[:, None]).sum(
                3
            )
        return sums.reshape(value.shape[0], -1, locations.shape[1]).transpose(1, 2).contiguous().to(value.dtype)

    @staticmethod
    def symbolic(g: Any, *arguments: Any) -> Any:
        value, locations = arguments[0], arguments[3]
        heads, channels = _size(value, 2), _size(value, 3)
        output = g.op("mmdeploy::MMCVMultiScaleDeformableAttention", *arguments[:5])
        return _typed(output, value, _size(value, 0), _size(locations, 1), heads and channels and heads * channels)


class _MaskedConv(torch.autograd.Function):
    @staticmethod
    @_untraced
    def forward(
        _: Any, input: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: Any = 0, stride: Any = 1
    ) -> Tensor:
        return functional.conv2d(input, weight, bias, stride, padding) * (mask[:, None] > 0)

    @staticmethod
    def symbolic(g: Any, input: Any, mask: Any, weight: Any, bias: Any, padding: Any = 0, stride: Any = 1) -> Any:
        inputs = (value for value in (input, mask, weight, bias) if value is not None)
        output = g.op("mmcv::MMCVMaskedConv2d", *inputs, padding_i=_pair(padding), stride_i=_pair(stride))
        return _typed(output, input, _size(input, 0), _size(weight, 0), _size(mask, 1), _size(mask, 2))


# The names of autograd functions, words in the names of their first parameters, and what stands in for them.
_FUNCTIONS: list[tuple[str, str, Any]] = [
    ("DeformConv2dFunction DeformConvFunction _DeformConv", ",offset,weight,stride,pad,dilation,groups", _Conv),
    (
        "ModulatedDeformConv2dFunction ModulatedDeformConvFunction _ModulatedDeformConv",
        ",offset,mask,weight,bias,stride,pad,dilation,groups",
        _ModulatedConv,
    ),
    ("_DCNv2 DCNv2Function", ",offset,mask,weight,bias,stride,pad,dilation,deformable", _DCNv2),
    ("DCNv3Function", ",offset,mask,kernel_h,kernel_w", _DCNv3),
    ("DCNv4Function", ",offset_mask,kernel_h,kernel_w", _DCNv4),
    (
        "MultiScaleDeformableAttnFunction MultiScaleDeformableAttnFunction_fp32 "
        "MultiScaleDeformableAttnFunction_fp16 MSDeformAttnFunction",
        "value,shapes,start,locations,weights",
        _Attention,
    ),
    ("MaskedConv2dFunction", ",mask,weight,bias,pad", _MaskedConv),
]


def _instance_style_dcnv2(original: Any) -> Any:
    if isinstance(inspect.getattr_static(original, "forward", None), staticmethod):
        return original
    return lambda stride, padding, dilation=1, deformable_groups=1: (
        lambda *tensors: _DCNv2.apply(*tensors, stride, padding, dilation, deformable_groups)
    )


def _dcnv3_in_pytorch(original: Any) -> Any:
    def forward(*arguments: Any) -> Any:
        if arguments[7] != arguments[8]:  # It swaps unequal paddings, unlike the kernel that it imitates.
            return original(*arguments)
        return _DCNv3.apply(*arguments[:14], 0, *arguments[14:])

    return forward


def _attention_in_pytorch(_: Any) -> Any:
    def forward(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Any:
        sizes = shapes[:, 0] * shapes[:, 1]
        return _Attention.apply(value, shapes, sizes.cumsum(0) - sizes, locations, weights)

    return forward


# Names in the module of a layer's class, and what makes a stand-in from the original.
_GLOBALS: dict[str, Callable[[Any], Any]] = {
    "DCNv2Function": _instance_style_dcnv2,
    "dcnv3_core_pytorch": _dcnv3_in_pytorch,
    "multi_scale_deformable_attn_pytorch": _attention_in_pytorch,
}


def _torchvision(g: Any, input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *constants: Any) -> Any:
    numbers = [symbolic_helper._parse_arg(value, "i") for value in constants]
    settings = numbers[0:2], numbers[2:4], numbers[4:6], numbers[6], numbers[7]
    if numbers[8]:
        return _ModulatedConv.symbolic(g, input, offset, mask, weight, bias, *settings)
    shaped = g.op("Reshape", bias, g.op("Constant", value_t=torch.tensor([-1, 1, 1])))
    return g.op("Add", _Conv.symbolic(g, input, offset, weight, *settings), shaped)


def _subclasses(root: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(root)
    for child in children:
        yield child
        yield from _subclasses(child)


def _takes(function: Any, words: list[str]) -> bool:
    """Forks keep a class's name and reorder its parameters."""
    names = list(inspect.signature(function).parameters)[1:]
    return len(names) >= len(words) and all(word in names[index] for index, word in enumerate(words))


# The code that the stand-ins were written for, by the digests of trtconv_torch/recognisers/versions.txt.
_RELEASES = """
    4c0404f34b231a8b ecb331da3b1f5fca 47c99e4fc7d633a8 665b04a88f73df01 a7e396283f1b4ec7 1308c5665a9a72a4
    6bb54eaa631b8292 6a9267d8667ca197 8a41e9e08fd79e7f 8a82071356fa716e b30ddf7c2779ea09 8deb9ca0cc6d5ea1
    1d12ec7193094ef2 7e9770501fbf03eb afe86c5a9480077b 8a7c6046ffdd1fd4 12a0632baf3ab05d f20123d594872b88
    c7ee891425547cf7 961c4b41b6a8dd8f dffd17047a3f7375 c536ea0283d5cda8 b719b708d69b254f b41d3609dea28c7d
    459ab7fd69445c31 cbb4f397758ad2b7 e2ab5ca9352806f3 ac2e21a6784d4081 7ee260f0feba86e2 ead30d39d1416bc0
    f6548d1eee002725 ff61e0a0a350f3eb 3b621968ce9da150
"""
_ATTENTION_OF_MMCV = "7973063183ffc9c3 73c04c92b6ca7244 46b02bf2ef41e8b2"


def _normalised(node: Any) -> Any:
    """A syntax tree without its docstrings, annotations and texts of errors, the same in every version of Python."""
    if isinstance(node, list):
        return [part for part in map(_normalised, node) if part is not None]
    if not isinstance(node, ast.AST):
        return node
    kind, fields = type(node).__name__, dict(ast.iter_fields(node))
    if kind == "Expr" and isinstance(fields["value"], ast.Constant):
        return None
    if kind in ("Raise", "Constant"):
        return "raise" if kind == "Raise" else ascii(fields["value"])
    if kind == "JoinedStr":
        return _normalised([part for part in fields["values"] if getattr(part, "value", None) != ""])
    if kind in ("Index", "ExtSlice"):
        return _normalised(fields["value"] if kind == "Index" else ast.Tuple(fields["dims"], ast.Load()))
    ignored = "ctx", "kind", "annotation", "returns", "type_comment", "msg"
    parts = ((name, _normalised(value)) for name, value in fields.items() if name not in ignored)
    return kind, sorted((name, value) for name, value in parts if value not in (None, []))


def _is_known(function: Any) -> bool:
    """One that reads none of its arguments stands for a missing extension, and has no meaning of its own."""
    try:
        steps = dis.get_instructions(inspect.unwrap(function))
        if not any("LOAD_FAST" in step.opname or "LOAD_DEREF" in step.opname for step in steps):
            return True
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError, TypeError):
        return False
    return hashlib.sha256(repr(_normalised(tree)).encode()).hexdigest()[:16] in f"{_RELEASES} {_ATTENTION_OF_MMCV}"


def _refusing(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise RuntimeError(
            f"{name} has the name of a function that trtconv knows, but other code. If it computes the same, pass it "
            "in `trusted`. Otherwise move what it does differently into the layer that calls it."
        )

    return refuse


def _compared(stand_in: Callable[..., Any], original: Any, name: str, is_trusted: bool) -> Callable[..., Any]:
    """Holds it against the original where that runs. The known extensions need a GPU."""

    @_untraced
    def compare(got: Tensor, *arguments: Any) -> Tensor:
        try:
            want = original(*(x.clone() if isinstance(x, Tensor) else x for x in arguments))
        except Exception:
            return got
        if got.shape != want.shape or (got - want).float().norm() > 2e-2 * want.float().norm():
            raise RuntimeError(f"{name} computes something else than the node that trtconv would write for it.")
        return got

    def call(*arguments: Any) -> Any:
        got = stand_in(*arguments)
        return compare(got, *arguments) if is_trusted or got.is_cuda else got

    return call


def _patches(model: nn.Module, trusted: Collection[Any]) -> Iterator[tuple[Any, str, Any]]:
    for kind in set(_subclasses(torch.autograd.Function)):
        for names, words, stand_in in _FUNCTIONS:
            name, original = kind.__name__, getattr(kind, "forward", None)
            if name in names.split() and kind.__module__ != __name__ and _takes(original, words.split(",")):
                forward = _compared(stand_in.forward, original, name, kind in trusted)
                yield (
                    kind,
                    "forward",
                    staticmethod(forward if kind in trusted or _is_known(original) else _refusing(name)),
                )
                yield kind, "symbolic", staticmethod(stand_in.symbolic)
    homes = {sys.modules.get(kind.__module__) for module in model.modules() for kind in type(module).__mro__}
    for home, (name, replace) in itertools.product(homes - {None}, _GLOBALS.items()):
        if (original := vars(home).get(name)) is None or (stand_in := replace(original)) is original:
            continue
        if isinstance(original, type):
            is_known = original in trusted or _is_known(getattr(original, "forward", None))
            yield home, name, stand_in if is_known else _refusing(name)
        elif original in trusted or _is_known(original):  # Other plain PyTorch is traced as it is written.
            yield home, name, _compared(stand_in, original, name, original in trusted)


class _Reads:
    """The tracer makes a constant of what Python reads from a tensor, and so of the branch that it then takes."""

    NAMES = "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"
    _OF_SHAPE = "aten::size", "aten::numel", "aten::new_", "aten::zeros_like", "aten::ones_like", "aten::full_like"

    def __init__(self, follow_example: bool, is_dynamic: bool) -> None:
        self._follow_example, self._is_dynamic = follow_example, is_dynamic
        self._inputs: set[int] = set()
        self._changes: list[Tensor] = []  # For each size that was read, 1 if it differs from the example's.

    def start(self, _: nn.Module, arguments: Any) -> None:
        if torch._C._get_tracing_state():
            self._inputs, self._changes = {_traced(x).unique() for x in _tensors(arguments)}, []

    def watching(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: Tensor, *rest: Any) -> Any:
            frame = sys._getframe(1)
            is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __name__)
            if torch._C._get_tracing_state() and not is_ours and not _is_in_assert(frame):
                self._note(tensor, f"{frame.f_code.co_filename}, line {frame.f_lineno}")
            return original(tensor, *rest)

        return read

    def _note(self, tensor: Tensor, place: str) -> None:
        pending, seen = [(_traced(tensor), True)], set()
        while pending:
            value, by_value = pending.pop()
            if (value.unique(), by_value) not in seen:
                seen.add((value.unique(), by_value))
                by_value = by_value and not value.node().kind().startswith(self._OF_SHAPE)
                pending += [(each, by_value) for each in value.node().inputs()]
        reached = {by_value for number, by_value in seen if number in self._inputs}
        if True in reached and not self._follow_example:
            raise RuntimeError(
                f"at {place}, the model reads a tensor's value, which would be the example's for every input. Use "
                "torch.where, or accept that with follow_example=True."
            )
        if reached == {False} and self._is_dynamic:
            now = _untraced(lambda: tensor.detach().clone())()
            self._changes.append((tensor != now).long().reshape(-1))

    def end(self, _: nn.Module, __: Any, result: Any) -> Any:
        """Adds to each output a zero that cannot be reshaped if one of those sizes has changed."""
        if not self._changes or not torch._C._get_tracing_state():
            return None
        length: Any = torch.cat(self._changes).sum() + 1
        return _plus(result, torch.zeros(1).reshape(length).sum())


def _plus(value: Any, zero: Tensor) -> Any:
    if isinstance(value, Tensor):
        return value | (zero > 0) if value.dtype == torch.bool else value + zero.to(value.dtype)
    if isinstance(value, dict):
        return {key: _plus(part, zero) for key, part in value.items()}
    return [_plus(part, zero) for part in value] if isinstance(value, (tuple, list)) else value


def _traced(tensor: Tensor) -> Any:
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ():
        yield from _tensors(part)


@functools.lru_cache(None)
def _lines_of_asserts(file: str) -> set[int]:
    found = [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.Assert)]
    return {line for node in found for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}


def _is_in_assert(frame: Any) -> bool:
    return frame.f_lineno in _lines_of_asserts(frame.f_code.co_filename)


@contextlib.contextmanager
def recognising(
    model: nn.Module, trusted: Collection[Any] = (), follow_example: bool = False, is_dynamic: bool = True
) -> Iterator[None]:
    """Inside this block, `torch.onnx.export` knows the model's deformable layers, and they run without extensions.

    Args:
        trusted: Edited copies of the known functions that compute the same.
        follow_example: Where Python reads a tensor's value, take the example's instead of refusing.
        is_dynamic: Whether the file may have dynamic axes.
    """
    torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", _torchvision, 9)
    reads = _Reads(follow_example, is_dynamic)
    with contextlib.ExitStack() as undo:
        watches = [(Tensor, name, reads.watching(getattr(Tensor, name))) for name in reads.NAMES]
        for owner, name, value in [*_patches(model, trusted), *watches]:
            undo.enter_context(mock.patch.object(owner, name, value, create=True))
        undo.enter_context(model.register_forward_pre_hook(reads.start))
        undo.enter_context(model.register_forward_hook(reads.end))
        yield


def export(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    *,
    trusted: Collection[Any] = (),
    follow_example: bool = False,
    **options: Any,
) -> None:
    """Writes the model as it is in eval mode, whole or not at all. `options` are those of `torch.onnx.export`."""
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module
    options.setdefault("opset_version", OPSET)
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False
    modes, target = {module: module.training for module in model.modules()}, Path(path).absolute()
    known = recognising(model, trusted, follow_example, bool(options.get("dynamic_axes")))
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder, known, torch.no_grad():
            torch.onnx.export(model.eval(), args, str(Path(folder, target.name)), **options)
            for file in Path(folder).iterdir():
                file.replace(target.with_name(file.name))
    finally:
        for module, training in modes.items():
            module.training = training
