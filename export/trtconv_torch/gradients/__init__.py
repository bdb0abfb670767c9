"""Backward passes: on kernels where there are some, and else by differentiating the reference."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trtconv.operators import OPERATORS
from trtconv.operators.spec import Arguments, Operator
from trtconv_torch import kernels
from trtconv_torch.calls import Call
from trtconv_torch.gradients import convolutions, sampling
from trtconv_torch.gradients.launching import Gradients, copy_into
from trtconv_torch.internals.dispatch import is_transformed

PLAIN = (Tensor, torch.nn.Parameter)  # Not traced, and no subclass.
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
_FOLDED = ("scale", "residual", "mean", "background", "joint_mask", "mask_sigmoid", "joined", "lines")


def pull_back(
    operator: Operator,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    upstream: Sequence[Tensor],
    wanted: list[str],
    argmax: Tensor | None,
) -> list[Tensor]:
    """The gradients of the wanted inputs. The kernels sum with atomics, and have no derivatives of their own."""
    if torch.is_autocast_enabled(device := upstream[0].device.type):
        with torch.autocast(device, enabled=False):
            return pull_back(operator, inputs, attributes, upstream, wanted, argmax)
    tensors = [upstream[0], *(tensor for tensor in inputs if tensor is not None)]
    is_plain = all(type(tensor) in PLAIN for tensor in tensors)
    plan = kernels.plans.get(kernels.signature_of(operator, inputs, attributes)) if is_plain else None
    call = None if plan else Call(operator, inputs, attributes)
    resolved = plan.attributes if plan else call and kernels.has_kernel(call) and call.resolved.attributes
    needs_reference = (
        torch.is_grad_enabled()
        or torch.are_deterministic_algorithms_enabled()
        or is_transformed()
        or not all(tensor.numel() > 0 for tensor in tensors)
    )
    if (
        not resolved
        or needs_reference
        or not _has_backward(operator, a := _arguments(operator, inputs, resolved, argmax))
    ):
        return _of_reference(call or Call(operator, inputs, attributes), upstream, wanted)
    if is_plain:
        return _on_kernels(operator, a, upstream[0], wanted)
    return _traceable(json.dumps([operator.name, resolved, wanted]), inputs, upstream[0], argmax)


def _arguments(operator: Operator, inputs: Sequence[Any], attributes: Any, argmax: Tensor | None) -> Arguments:
    tensors = {port.name: tensor for port, tensor in zip(operator.inputs, inputs, strict=True)}
    return Arguments(**tensors, **attributes, argmax=argmax)


def _has_backward(operator: Operator, arguments: Arguments) -> bool:
    a = vars(arguments)
    pads = list(a.get("pads", ()))
    return (
        operator.name in _BACKWARDS
        and a.get("map", ()) is not None
        and not any(isinstance(a.get(name), Tensor) or a.get(name) for name in _FOLDED)
        and (a.get("activation", "none"), a.get("mask_gain", 1)) == ("none", 1)
        and pads == pads[: len(pads) // 2] * 2
    )


def _on_kernels(operator: Operator, a: Arguments, gradient: Tensor, wanted: list[str]) -> list[Tensor]:
    found = _BACKWARDS[operator.name](a, gradient, wanted)  # Autograd has chosen the GPU.
    results = []
    for name in wanted:  # Each is let go as soon as it has its input's type and layout.
        like, result = getattr(a, name), found.pop(name)
        assert result is not None
        same = (result.dtype, result.stride()) == (like.dtype, like.stride())
        results.append(result if same else copy_into(torch.empty_like(like), result))
    return results


@torch.library.custom_op("trtconv_gradients::pull_back", mutates_args=())
def _traceable(settings: str, inputs: Sequence[Tensor | None], gradient: Tensor, argmax: Tensor | None) -> list[Tensor]:
    """For torch.compile."""
    name, attributes, wanted = json.loads(settings)
    operator = next(operator for operator in OPERATORS if operator.name == name)
    with torch.cuda.device(gradient.device):
        results = _on_kernels(operator, _arguments(operator, inputs, attributes, argmax), gradient, wanted)
    likes: list[Any] = [inputs[operator.port(port)] for port in wanted]
    return [torch.empty_like(like).copy_(result) for like, result in zip(likes, results, strict=True)]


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
