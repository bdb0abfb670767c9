"""Other tools' deformable nodes, rewritten as ours."""

from typing import Any

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import edit, nodes
from trtconv.operators.deformable import DEFORM_CONV, DEFORM_SAMPLE
from trtconv.operators.shapes import differ, require, show


def _inputs(node: ir.Node, names: tuple[str, ...], required: int) -> dict[str, ir.Value | None]:
    if not required <= len(node.inputs) <= len(names):
        raise Error(f"it has {len(node.inputs)} inputs, but takes {', '.join(names)}.")
    inputs = dict(zip(names, node.inputs, strict=False))
    for name in names[:required]:
        require(inputs[name] is not None, f"the input '{name}' is missing")
    return inputs


def check_kernel(node: ir.Node, weight: ir.Value | None, attribute: str = "kernel_shape") -> None:
    stated, shape = edit.attributes_of(node).get(attribute), edit.shape_of(weight)
    if isinstance(stated, tuple) and shape and (len(stated) != len(shape) - 2 or any(map(differ, stated, shape[2:]))):
        raise Error(f"'{attribute}' is {list(stated)}, but weight has shape {show(shape)}.")


def from_standard(node: ir.Node) -> None:
    inputs = _inputs(node, ("input", "weight", "offset", "bias", "mask"), 3)
    check_kernel(node, inputs["weight"])
    attributes = {name: value for name, value in edit.attributes_of(node).items() if name != "kernel_shape"}
    nodes.replace_node(node, DEFORM_CONV, **inputs, **attributes)


def _pair(attributes: dict[str, Any], name: str) -> tuple[int, ...]:
    """These nodes have no defaults, and a guess would give wrong numbers of the right shape."""
    if name not in attributes:
        raise Error(f"the attribute '{name}' is missing.")
    value = attributes[name] if isinstance(attributes[name], tuple) else (attributes[name],)
    return value * 2 if len(value) == 1 else value


def _required(attributes: dict[str, Any], *spellings: str) -> Any:
    for name in spellings:
        if name in attributes:
            return attributes[name]
    raise Error(f"the attribute '{spellings[0]}' is missing.")


def _from_mmcv(node: ir.Node, inputs: dict[str, ir.Value | None]) -> None:
    attributes = edit.attributes_of(node)
    check_kernel(node, inputs["weight"], "kernel_size")
    padding = _pair(attributes, "padding")
    nodes.replace_node(
        node,
        DEFORM_CONV,
        **inputs,
        strides=_pair(attributes, "stride"),
        # mmdeploy writes four paddings as (top, bottom, left, right).
        pads=padding[0::2] + padding[1::2] if len(padding) == 4 else padding * 2,
        dilations=_pair(attributes, "dilation"),
        group=_required(attributes, "groups", "group"),
        offset_group=_required(attributes, "deform_groups", "deformable_group", "deformable_groups"),
    )


def from_mmcv_v1(node: ir.Node) -> None:
    _from_mmcv(node, _inputs(node, ("input", "offset", "weight"), 3))


def from_mmcv_v2(node: ir.Node) -> None:
    _from_mmcv(node, _inputs(node, ("input", "offset", "mask", "weight", "bias"), 4))


def from_nvidia(node: ir.Node) -> None:
    for name in ("stride", "padding", "dilation"):
        values = _pair(edit.attributes_of(node), name)
        if len(set(values)) > 1:
            raise Error(
                f"'{name}' is {list(values)}. NVIDIA's plugin reads that as (W, H) while exporters write (H, W), so "
                "its meaning is unknown. Export the model with `trtconv export`, or as a standard DeformConv."
            )
    from_mmcv_v2(node)


def _from_sampling(node: ir.Node, inputs: dict[str, ir.Value | None], names: tuple[str, ...], scale: str) -> None:
    """`names` are those of the kernel, stride, padding and dilation, with {} for the axis. There is no softmax."""
    attributes = edit.attributes_of(node)
    kernel, strides, pads, dilations = (
        tuple(_required(attributes, name.format(axis)) for axis in "hw") for name in names
    )
    options = {
        "group": _required(attributes, "group"),
        "offset_scale": _required(attributes, scale),
        "remove_center": attributes.get("remove_center", 0),
    }
    shape, groups, each = edit.shape_of(inputs["input"]), options["group"], attributes.get("group_channels")
    if shape and isinstance(groups, int) and isinstance(each, int) and differ(groups * each, shape[-1]):
        raise Error(f"'group' is {groups} and 'group_channels' is {each}, but input has shape {show(shape)}.")
    nodes.replace_node(
        node,
        DEFORM_SAMPLE,
        **inputs,
        kernel_shape=kernel,
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        **options,
    )


def from_dcnv3(node: ir.Node) -> None:
    _from_sampling(
        node,
        _inputs(node, ("input", "offset", "mask"), 3),
        ("kernel_{}", "stride_{}", "pad_{}", "dilation_{}"),
        "offset_scale",
    )


def from_dcnv4(node: ir.Node) -> None:
    _from_sampling(node, _inputs(node, ("input", "offset"), 2), ("k{}", "s{}", "p{}", "d{}"), "offscale")
