"""Stands in for `mmcv._ext`, which mmcv-lite lacks. With it, mmcv's own classes and mmdet's models run on a CPU.

torchvision computes the results. Like compiled code, each function needs its tensors' memory, so none can be traced.
"""

import functools
import importlib.machinery
import itertools
import sys
import types

import torch
from torchvision import ops

extension = types.ModuleType("mmcv._ext")
extension.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)


def install():
    """To be called before `mmcv.ops` or `mmdet.models` is imported."""
    sys.modules["mmcv._ext"] = extension


def _missing(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def function(*_, **__):
        raise NotImplementedError(f"mmcv._ext.{name} is not compiled")

    return function


extension.__getattr__ = _missing


def _compiled(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*(torch.from_numpy(x.detach().numpy()) if torch.is_tensor(x) else x for x in args), **kwargs)

    setattr(extension, function.__name__, call)
    return call


@_compiled
def deform_conv_forward(input, weight, offset, output, *_, **k):
    window = [(k[f"{name}H"], k[f"{name}W"]) for name in ("d", "pad", "dilation")]
    output.copy_(ops.deform_conv2d(input, offset, weight, None, *window))


@_compiled
def modulated_deform_conv_forward(input, weight, bias, _ones, offset, mask, output, _columns, **k):
    """The kernel takes each image's offsets and mask from the start of their memory, whatever their size."""
    window = [(k[f"{name}_h"], k[f"{name}_w"]) for name in ("stride", "pad", "dilation")]
    offset, mask = (
        torch.stack([image.flatten()[: len(image) * output[0, 0].numel()] for image in maps]).view(
            len(maps), -1, *output.shape[2:]
        )
        for maps in (offset, mask)
    )
    output.copy_(ops.deform_conv2d(input, offset, weight, bias if k["with_bias"] else None, *window, mask))


@_compiled
def masked_im2col_forward(features, rows, columns, patches, kernel_h, kernel_w, pad_h, pad_w):
    width = features.shape[3] + 2 * pad_w - kernel_w + 1
    unfolded = torch.nn.functional.unfold(features, (kernel_h, kernel_w), padding=(pad_h, pad_w))
    patches.copy_(unfolded[0][:, rows * width + columns])


@_compiled
def masked_col2im_forward(values, rows, columns, output, **_):
    output[0, :, rows, columns] = values


@_compiled
def roi_align_forward(input, rois, output, *_, spatial_scale, sampling_ratio, pool_mode, aligned, **__):
    if pool_mode != 1:
        raise NotImplementedError("torchvision has only the average")
    output.copy_(ops.roi_align(input, rois, output.shape[2:], spatial_scale, sampling_ratio, aligned))


@_compiled
def deform_roi_pool_forward(input, rois, offset, output, *, spatial_scale, sampling_ratio, gamma, **_):
    """A bin is that of RoIAlign on the box as that bin's offset moves it."""
    size = output.shape[2:]
    offset = offset if offset.numel() else rois.new_zeros(len(rois), 2, *size)
    for row, column in itertools.product(*map(range, size)):
        moved = rois.double()  # So that moving a box does not change its size.
        moved[:, 1:] += (gamma * (rois[:, 3:] - rois[:, 1:3]) * offset[:, :, row, column]).repeat(1, 2)
        pooled = ops.roi_align(input.double(), moved, size, spatial_scale, sampling_ratio, aligned=True)
        output[:, :, row, column] = pooled[:, :, row, column]


@_compiled
def nms(boxes, scores, iou_threshold, offset):
    return ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)
