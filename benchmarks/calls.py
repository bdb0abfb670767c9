"""python -m benchmarks.calls

What `compile` adds to a call of `Engine` on the same CUDA tensors, in microseconds of the host's time. It needs
PyTorch with CUDA and TensorRT in one Python.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import trtconv_torch
from benchmarks.sequences import medians
from samples.video.model import Denoiser


def models() -> Iterator[tuple[str, nn.Module, tuple[Any, ...]]]:
    x = torch.randn(1, 16, 32, 32)
    yield "deformable", torchvision.ops.DeformConv2d(16, 16, 3, padding=1), (x, torch.randn(1, 18, 32, 32))
    sites = torch.stack(torch.unravel_index(torch.randperm(32**3)[:2000], (1, 32, 32, 32)), 1).int()
    cloud = trtconv_torch.SparseTensor(torch.randn(2000, 16), sites, [32] * 3, 1)
    yield "sparse", trtconv_torch.nn.SparseConv3d(16, 16, 3, stride=2), (cloud,)
    yield "stateful", Denoiser(), (x[:, :1],)


def on_gpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cuda()
    return trtconv_torch.SparseTensor(value.features.cuda(), value.indices.cuda(), value.spatial_shape, 1)


def dense(result: Any) -> Tensor:
    x = next(iter(result.values())) if isinstance(result, dict) else result
    return (x if isinstance(x, Tensor) else x.dense()).cpu()


def measure(model: nn.Module, args: tuple[Any, ...]) -> dict[str, float]:
    fast, given = trtconv_torch.compile(model.eval(), args), tuple(map(on_gpu, args))
    reference = copy.deepcopy(model)
    for _ in range(4):
        torch.testing.assert_close(dense(fast(*given)), dense(reference(*args)), atol=1e-4, rtol=1e-4)
    run = fast.start()
    tensors = [x for arg in given for x in ([arg] if isinstance(arg, Tensor) else [arg.features, arg.indices])]
    feed = dict(zip(run.inputs, tensors, strict=True))
    calls = {"engine": lambda: run(feed, stream=0), "compiled": lambda: fast(*given)}
    return medians(calls, torch.cuda.synchronize, with_wait=False)


if __name__ == "__main__":
    with torch.no_grad():
        for name, model, args in models():
            print(name, json.dumps(measure(model, args)), flush=True)
