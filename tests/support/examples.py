"""One small call of every operator, for the tests that all of them must pass."""

import torch

from trtconv.operators import OPERATORS
from trtconv.operators.integers import IMMEDIATE, Code, Step
from trtconv_torch import kernels
from trtconv_torch.calls import Call

BY_NAME = {operator.name: operator for operator in OPERATORS}
WINDOW = {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2]}
PROGRAM = [  # The two halves of a product.
    Step(Code.LOAD, 0, (IMMEDIATE,), 0),
    Step(Code.LOAD, 1, (IMMEDIATE,), 1),
    Step(Code.MUL, 0, (0, 1)),
    Step(Code.STORE, 0, (0, IMMEDIATE), 0),
    Step(Code.SHIFT_RIGHT, 0, (0, IMMEDIATE), 32),
    Step(Code.STORE, 0, (0, IMMEDIATE), 1),
]


def _arguments(randn, integers):
    def fused(*shape):
        return {
            "scale": randn(shape[1]).float(),
            "bias": randn(shape[1]).float(),
            "residual": randn(*shape),
            "activation": "leaky_relu",
            "alpha": 0.1,
        }

    def clouds(**more):
        grid = {"spatial_shape": [3, 4, 5], "corner": [-1.5, -1.0, -1.0], "voxel_size": [0.6, 0.5, 0.7]}
        return {"points": randn(2, 300, 4).float(), "lengths": integers(200, 300, 2), **grid, "max_points": 3, **more}

    mask = integers(0, 2, 2, 1, 4, 11)
    pixels, count = Call(BY_NAME["active_pixels"], [mask], {}).reference()
    norm = {
        name: randn(*shape).float()
        for name, shape in (("mean", (2, 3)), ("rstd", (2, 3)), ("gamma", (12,)), ("beta", (12,)))
    }
    volume = {"strides": [1, 2, 1], "pads": [1, 0, 1, 0, 1, 1]}
    sites, kernel = torch.cat([integers(0, 2, 200, 1), integers(0, 6, 200, 3)], 1), {"kernel_shape": [3, 2, 3]}
    # These fill their outputs, since what unused rows hold is not defined.
    return {
        "deform_conv": {
            "input": randn(2, 16, 7, 9),
            "offset": randn(2, 2 * 6 * 3, 4, 11),
            "weight": randn(12, 8, 3, 2),
            "group": 2,
            "offset_group": 2,
            "joint_mask": 1,
            "mask_sigmoid": 1,
            "mask_gain": 2.0,
            **WINDOW,
            **fused(2, 12, 4, 11),
        },
        "deform_sample": {
            "input": randn(2, 7, 9, 16),
            "offset": randn(2, 4, 11, 24),
            "mask": randn(2, 4, 11, 12),
            "kernel_shape": [3, 2],
            "group": 2,
            "offset_scale": 1.5,
            "softmax": 1,
            **WINDOW,
        },
        "deform_attention": {
            "value": randn(2, 41, 3, 8),
            "spatial_shapes": integers(0, 1, 2, 2) + torch.tensor([[5, 7], [3, 2]], dtype=torch.int32),
            "level_start_index": torch.tensor([0, 35], dtype=torch.int32),
            "locations": randn(2, 9, 3, 5, 2),
            "weights": randn(2, 9, 3, 5),
            "reference": randn(2, 9, 1, 4).float().sigmoid(),
            "points_per_level": [3, 2],
            "softmax": 1,
            "offset_scale": 0.75,
        },
        "active_pixels": {"mask": mask},
        "masked_conv": {
            "input": randn(2, 16, 7, 9),
            "pixels": pixels,
            "count": count,
            "weight": randn(12, 16, 3, 2),
            "fill": -5.0,
            **norm,
            **WINDOW,
            **fused(2, 12, 4, 11),
        },
        "conv": {
            "input": randn(2, 10, 4, 5, 6),
            "weight": randn(12, 5, 2, 3, 3),
            "group": 2,
            **volume,
            **fused(2, 12, 4, 2, 6),
        },
        "conv_transpose": {
            "input": randn(2, 10, 4, 2, 6),
            "weight": randn(10, 6, 2, 3, 3),
            "group": 2,
            "output_padding": [0, 1, 0],
            **volume,
            **fused(2, 12, 4, 5, 6),
        },
        "group_norm": {"input": randn(2, 12, 3, 4, 5), "groups": 3, **fused(2, 12, 3, 4, 5), "activation": "gelu"},
        "group_statistics": {"input": randn(2, 12, 4, 5), "groups": 3, "unbiased": 1},
        "vol2col": {"input": randn(2, 3, 4, 5, 6), "kernel_shape": [2, 3, 3], **volume},
        "col2vol": {"columns": randn(2, 54, 48), "output_size": [4, 5, 6], "kernel_shape": [2, 3, 3], **volume},
        "voxelize": clouds(capacity=50),
        "sparse_sites": {
            "coordinates": sites,
            "count": integers(150, 151, 1),
            "spatial_shape": [6, 3, 6],
            "capacity": 100,
            **kernel,
            **volume,
        },
        "sparse_cells": {
            "coordinates": sites,
            "count": integers(150, 151, 1),
            "spatial_shape": [6, 3, 6],
            "capacity": 50,
            **kernel,
            **volume,
        },
        "sparse_map": {
            "inputs": sites,
            "outputs": sites[:90],
            "input_count": integers(150, 151, 1),
            **kernel,
            **volume,
        },
        "sparse_conv": {
            "features": randn(50, 5),
            "map": integers(-20, 55, 9, 140),
            "weight": randn(12, 9, 5),
            **fused(140, 12),
        },
        "sparse_order": {"map": integers(-90, 55, 9, 300)},
        "sparse_pool": {"features": randn(50, 12), "map": integers(-90, 55, 4, 140)},
        "to_dense": {
            "features": randn(200, 12),
            "coordinates": sites,
            "count": integers(150, 151, 1),
            "batch_size": 2,
            "spatial_shape": [5, 6, 7],
        },
        "direct_max_pool": {
            "in_map": integers(-1, 52, 200),
            "out_map": integers(-1, 72, 200),
            "features": randn(50, 12),
            "out_rows": 70,
        },
        "flex_pool": {"features": randn(2, 12, 70), "neighbours": integers(-30, 72, 2, 3, 70)},
        "flex_conv": {
            "features": randn(2, 12, 70),
            "weight": randn(10, 4, 12),
            "neighbours": integers(-1, 72, 2, 9, 70),
            "positions": randn(2, 3, 70).float(),
            **fused(2, 10, 70),
        },
        "knn": {"positions": randn(2, 3, 70).float(), "k": 5},
        "hard_voxelize": clouds(keep_voxels=30),
        "select_rows": {"mask": integers(-1, 2, 200), "count": integers(150, 151, 1)},
        "unique_rows": {"keys": sites - 2, "count": integers(150, 151, 1)},
        "nms": {
            "boxes": integers(1, 200, 2, 60, 5) / 16,
            "scores": randn(2, 3, 60).float(),
            "threshold": torch.tensor([0.125]),
            "score_threshold": torch.tensor([-1.0]),
            "labels": integers(0, 2, 2, 60),
            "count": integers(50, 51, 1),
            "pre_max": 40,
            "post_max": 24,
        },
        "roi_align": {
            "input": randn(2, 12, 7, 9),
            "boxes": integers(0, 80, 20, 4) / 8 + torch.tensor([-3, -3, 7, 7]) + 2.0**-5,
            "images": integers(0, 2, 20),
            "count": integers(17, 18, 1),
            "output_height": 3,
            "output_width": 2,
            "spatial_scale": 0.5,
        },
        "sort_rows": {"keys": integers(-3, 3, 3, 70, 2), "descending": 1},
        "float_keys": {"input": randn(3, 70).float()},
        "integer_program": {
            "steps": torch.tensor([step.words() for step in PROGRAM], dtype=torch.int32),
            "input_0": integers(-(2**31), 2**31, 3, 70),
            "input_1": integers(-(2**31), 2**31, 3, 1),
            "results": 2,
        },
        "patch_attention": {
            "qkv": randn(40, 96),
            "order": torch.arange(40, dtype=torch.int32) * 7 % 40,
            "frames": (torch.arange(40, dtype=torch.int32) * 23 % 40 >= 11).int(),
            "heads": 2,
            "patch_size": 16,
            "scale": 0.25,
            "equal_patches": 1,
        },
        "scatter_rows": {
            "base": randn(70, 12),
            "features": randn(200, 12),
            "index": integers(-1, 72, 200),
            "count": integers(150, 151, 1),
            "reduction": "mean",
            "include_base": 1,
        },
        "bev_pool": {
            "depth": randn(90),
            "features": randn(30, 12),
            "depth_index": integers(-1, 92, 400),
            "feature_index": integers(-1, 32, 400),
            "cells": integers(-1, 5, 400) ** 3,
            "count": integers(350, 351, 1),
            "out_rows": 40,
        },
        "camera_attention": {
            "value": randn(2, 50, 3, 8),
            "spatial_shapes": torch.tensor([[[5, 7]], [[5, 3]]], dtype=torch.int32),
            "level_start_index": torch.tensor([[0], [35]], dtype=torch.int32),
            "reference": randn(2, 9, 2, 2, 2).float().sigmoid(),
            "weights": randn(2, 9, 3, 1, 1, 4),
            "offset": randn(2, 9, 3, 1, 4, 2),
            "visible": integers(0, 2, 2, 9, 2),
        },
        "activate_rows": {
            "features": randn(50, 5),
            "joined": randn(50, 16),
            "function": "layer_norm",
            "parameter": 1e-5,
            **fused(50, 21),
        },
        "quantize_rows": {"features": randn(50, 21), "step": 2.0**-6},
        # With powers of two, no rounding of a product can move a result across a step.
        "sparse_conv_int8": {
            "packed_features": integers(-(2**31), 2**31, 50, 8),
            "map": integers(-20, 55, 9, 140),
            "packed_weight": integers(-(2**31), 2**31, 21, 9, 8),
            "scale": 2.0 ** integers(-16, -13, 21),
            "bias": integers(-64, 64, 21) / 32 + 2.0**-17,
            "residual": (randn(140, 21) * 16).round() / 16,
            "packed_residual": integers(-(2**31), 2**31, 140, 8),
            "activation": "relu",
            "residual_step": 2.0**-6,
            "output_step": 2.0**-4,
        },
    }


def example(name, dtype=torch.float32, device="cpu"):
    """The operator's inputs and attributes by name."""
    generator = torch.Generator().manual_seed(0)
    arguments = _arguments(
        lambda *shape: torch.randn(shape, generator=generator).to(dtype),
        lambda low, high, *shape: torch.randint(low, high, shape, generator=generator, dtype=torch.int32),
    )[name]
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in arguments.items()}


def example_call(name, dtype=torch.float32, device="cpu"):
    arguments = example(name, dtype, device)
    return Call(BY_NAME[name], [arguments.pop(port.name, None) for port in BY_NAME[name].inputs], arguments)


def as_plugin(call):
    """What an engine tells the plugin of a call: its type, its attributes, and each tensor's type, layout and shape."""
    launch, ports = kernels.Launch(call), [*(port for port, _ in call.present), *call.operator.outputs]
    tensors = [
        (kernels.ONNX_TYPES[t.dtype], int(port.is_map and t.dim() in (4, 5) and t.element_size() == 2), list(t.shape))
        for port, t in zip(ports, launch.inputs + launch.outputs, strict=True)
    ]
    return {"type": call.operator.node_type, "attributes": launch.attributes, "tensors": tensors}


def as_list(result):
    return [result] if torch.is_tensor(result) else list(result)
