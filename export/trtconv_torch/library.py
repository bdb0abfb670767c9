"""Registers each operator as torch.ops.trtconv.<name>, with the inputs and attributes of its ONNX node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtconv.operators import OPERATORS
from trtconv.operators.spec import DOMAIN, Operator, Role, item_type
from trtconv_torch import gradients, kernels
from trtconv_torch.calls import Call
from trtconv_torch.internals.dispatch import is_observed

_library = torch.library.Library(DOMAIN, "DEF")
_BY_NAME = {operator.name: operator for operator in OPERATORS}


def torch_op(operator: Operator) -> Any:
    return getattr(getattr(torch.ops, DOMAIN), operator.name).default


def split_arguments(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The inputs in their order, and the attributes by name."""
    named = dict(zip(operator.arguments, args, strict=False)) | kwargs
    return [named.pop(port.name, None) for port in operator.inputs], named


def _schema(operator: Operator) -> str:
    last = max(index for index, port in enumerate(operator.inputs) if not port.optional)
    parameters = {
        port.name: f"Tensor{'?' * port.optional} {port.name}{'=None' * (index > last)}"
        for index, port in enumerate(operator.inputs)
    }
    for name, default in operator.defaults.items():
        kind = f"{item_type(default).__name__}[]" if isinstance(default, tuple) else type(default).__name__
        parameters[name] = f"{kind} {name}={list(default) if isinstance(default, tuple) else default!r}"
    ordered = [parameters[name] for name in operator.arguments]
    return f"{operator.name}({', '.join(ordered)}) -> ({', '.join(['Tensor'] * len(operator.outputs))})"


def _unwrap(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def dispatch(name: str, *args: Any, **kwargs: Any) -> Any:
    """As `torch.ops.trtconv.<name>`. Plain tensors on a GPU are spared the time of PyTorch's dispatcher."""
    if not torch.compiler.is_compiling() and args[0].is_cuda and not is_observed():
        operator = _BY_NAME[name]
        inputs, attributes = split_arguments(operator, args, kwargs)
        tensors = [tensor for tensor in inputs if tensor is not None]
        if all(type(tensor) in gradients.PLAIN for tensor in tensors):
            if torch.is_autocast_enabled("cuda") and _has_weights(operator):
                inputs = _lowered(operator, inputs, "cuda")
            if torch.is_grad_enabled() and operator.differentiable and any(x.requires_grad for x in tensors):
                return _Eager.apply(operator, attributes, *inputs)
            if not any(x.requires_grad for x in tensors) or not torch.is_grad_enabled():
                return _unwrap(kernels.run(operator, inputs, attributes))
    return getattr(torch.ops.trtconv, name)(*args, **kwargs)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, attributes: dict[str, Any], *inputs: Tensor | None) -> Any:
        outputs = kernels.run(operator, inputs, attributes)
        ctx.operator, ctx.attributes = operator, attributes
        ctx.save_for_backward(*inputs, _argmax(operator, outputs))
        return _unwrap(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        names = (port.name for port in ctx.operator.inputs)
        return (
            None,
            None,
            *_backward(ctx.operator, ctx, upstream, dict(zip(names, ctx.needs_input_grad[2:], strict=True))),
        )


def _argmax(operator: Operator, outputs: Any) -> Tensor | None:
    return outputs[1] if operator.name == "direct_max_pool" else None


def _backward(
    operator: Operator, ctx: Any, upstream: Sequence[Tensor], needs: dict[str, bool]
) -> tuple[Tensor | None, ...]:
    *inputs, argmax = ctx.saved_tensors
    wanted = [name for name, needed in needs.items() if needed]
    found = gradients.pull_back(operator, inputs, ctx.attributes, upstream, wanted, argmax)
    return tuple(map(dict(zip(wanted, found, strict=True)).get, needs))


def _has_weights(operator: Operator) -> bool:
    return any(port.role == Role.WEIGHTS for port in operator.inputs)


def _lowered(operator: Operator, inputs: Sequence[Any], device: str) -> list[Any]:
    """Under autocast, features and weights go to the lower precision. Offsets and positions keep theirs."""
    dtype, roles = torch.get_autocast_dtype(device), (Role.FEATURES, Role.WEIGHTS)
    return [
        tensor.to(dtype) if port.role in roles and tensor is not None and tensor.dtype != torch.float64 else tensor
        for port, tensor in zip(operator.inputs, inputs, strict=True)
    ]


def _register(operator: Operator) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        return _unwrap(kernels.run(operator, *split_arguments(operator, args, kwargs)))

    def fake(*args: Any, **kwargs: Any) -> Any:
        call = Call(operator, *split_arguments(operator, args, kwargs))
        return _unwrap(call.empty_outputs(lambda: torch.library.get_ctx().new_dynamic_size()))

    _library.define(_schema(operator), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(operator.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(torch_op(operator), fake, lib=_library)
    if operator.differentiable:
        _register_backward(operator)
    if _has_weights(operator):
        for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
            _register_autocast(operator, device, key)


def _register_backward(operator: Operator) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.attributes = split_arguments(operator, inputs, {})
        ctx.save_for_backward(*tensors, _argmax(operator, output))

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        needs = dict(zip(operator.arguments, ctx.needs_input_grad, strict=False))
        return _backward(operator, ctx, upstream, needs)

    torch.library.register_autograd(torch_op(operator), backward, setup_context=save, lib=_library)


def _register_autocast(operator: Operator, device: str, key: str) -> None:
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs, attributes = split_arguments(operator, args, kwargs)
        inputs = _lowered(operator, inputs, device)
        with torch.autocast(device, enabled=False):
            tensors = {port.name: tensor for port, tensor in zip(operator.inputs, inputs, strict=True)}
            return torch_op(operator)(**tensors, **attributes)

    _library.impl(operator.name, run, key)


for _operator in OPERATORS:
    _register(_operator)
