"""Backward passes: on kernels where there are some, and else by differentiating the reference."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtconv.operators import OPERATORS
from trtconv.operators.spec import Arguments
from trtconv_torch import kernels
from trtconv_torch.calls import Call
from trtconv_torch.gradients import convolutions, sampling
from trtconv_torch.gradients.launching import Gradients

# Each takes the arguments, the output's gradient and the names of the inputs whose gradients are wanted.
_BACKWARDS: dict[str, Callable[[Arguments, Tensor, Sequence[str]], Gradients]] = {
    "conv": convolutions.conv,
    "conv_transpose": convolutions.conv_transpose,
    "deform_attention": sampling.deform_attention,
    "deform_conv": convolutions.deform_conv,
    "deform_sample": sampling.deform_sample,
    "direct_max_pool": sampling.direct_max_pool,
    "flex_conv": convolutions.flex_conv,
    "masked_conv": convolutions.masked_conv,
    "sparse_conv": convolutions.sparse_conv,
}
# What folds give a node. The backward passes leave these to the reference.
_FOLDED = ("scale", "residual", "mean", "joint_mask", "mask_sigmoid")


def pull_back(call: Call, upstream: Sequence[Tensor], wanted: list[str], argmax: Tensor | None) -> list[Tensor]:
    with torch.autocast(call.device.type, enabled=False):
        if not _has_backward(call, upstream[0]):
            return _of_reference(call, upstream, wanted)
        if all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in (upstream[0], *dict(call.present).values())):
            return _on_kernels(call, upstream[0], wanted, argmax)
        settings = json.dumps([call.operator.name, call.given_attributes, wanted])
        return _traceable(settings, call.inputs, upstream[0], argmax)


def _arguments(call: Call, **more: Any) -> Arguments:
    tensors = {port.name: tensor for port, tensor in zip(call.operator.inputs, call.inputs, strict=True)}
    return Arguments(**tensors, **call.resolved.attributes, **more)


def _has_backward(call: Call, gradient: Tensor) -> bool:
    """The kernels sum with atomics, and have no derivatives of their own."""
    if call.operator.name not in _BACKWARDS or not kernels.has_kernel(call):
        return False
    if torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled():
        return False
    a = vars(_arguments(call))
    pads = list(a.get("pads", ()))
    return (
        not any(isinstance(a.get(name), Tensor) or a.get(name) for name in _FOLDED)
        and (a.get("activation", "none"), a.get("mask_gain", 1)) == ("none", 1)
        and pads == pads[: len(pads) // 2] * 2
        and all(tensor.numel() > 0 for tensor in (gradient, *dict(call.present).values()))
        and not torch._C._are_functorch_transforms_active()
    )


def _on_kernels(call: Call, gradient: Tensor, wanted: list[str], argmax: Tensor | None) -> list[Tensor]:
    a = _arguments(call, argmax=argmax)
    with torch.cuda.device(call.device):
        found = _BACKWARDS[call.operator.name](a, gradient.to(call.dtype), wanted)
    results = []
    for name in wanted:  # Each is let go as soon as it has its input's type and layout.
        like, result = getattr(a, name), found.pop(name)
        assert result is not None
        same = (result.dtype, result.stride()) == (like.dtype, like.stride())
        results.append(result if same else torch.empty_like(like).copy_(result))
    return results


@torch.library.custom_op("trtconv_gradients::pull_back", mutates_args=())
def _traceable(settings: str, inputs: Sequence[Tensor | None], gradient: Tensor, argmax: Tensor | None) -> list[Tensor]:
    """For torch.compile."""
    name, attributes, wanted = json.loads(settings)
    call = Call(next(operator for operator in OPERATORS if operator.name == name), inputs, attributes)
    results = zip(wanted, _on_kernels(call, gradient, wanted, argmax), strict=True)
    return [torch.empty_like(inputs[call.operator.port(name)]).copy_(result) for name, result in results]  # type: ignore[arg-type]


@_traceable.register_fake
def _(settings: str, inputs: Sequence[Any], gradient: Tensor, argmax: Tensor | None) -> list[Tensor]:
    name, _, wanted = json.loads(settings)
    operator = next(operator for operator in OPERATORS if operator.name == name)
    return [torch.empty_like(inputs[operator.port(port)]) for port in wanted]


def _of_reference(call: Call, upstream: Sequence[Tensor], wanted: list[str]) -> list[Tensor]:
    """It is computed again."""
    ports = list(map(call.operator.port, wanted))

    def features(*varied: Tensor) -> list[Tensor]:
        chosen = dict(zip(ports, varied, strict=True))
        outputs = call.reference([chosen.get(index, tensor) for index, tensor in enumerate(call.inputs)])
        return [output for output in outputs if output.is_floating_point()]

    results, vjp = torch.func.vjp(features, *(call.inputs[index] for index in ports))[:2]
    return list(vjp([gradient.to(result.dtype) for gradient, result in zip(upstream, results, strict=False)]))
