"""The module that `compile` gives."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from trtconv.arrays import on_host
from trtconv.device.device_array import DeviceView
from trtconv.errors import Error
from trtconv.runtime.loading import Runnable
from trtconv.signature import Sizes
from trtconv_torch.compiling.ports import Ports
from trtconv_torch.compiling.structure import Arguments, Maker
from trtconv_torch.internals.dispatch import raw_stream


class CompiledModel(nn.Module):
    """Is called as its model is. It has no parameters, and its results have no gradients.

    Attributes:
        cached: Whether its engine came from the cache.
    """

    def __init__(
        self,
        load: Callable[[], Runnable],
        arguments: Arguments,
        make_result: Maker,
        ports: Ports,
        device: torch.device | None,
        cached: bool,
    ) -> None:
        """Without a `device`, tensors go through the host."""
        super().__init__()
        self.cached, self.training = cached, False
        self._load, self._arguments, self._make_result = load, arguments, make_result
        self._ports, self._device = ports, device
        self._runner: Any = None
        self._dtypes: dict[str, torch.dtype] = {}

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._make_result(iter(self.run(self._arguments.tensors(args, kwargs))))

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """From the tensors among the arguments to those among the results."""
        runner, device, names = self._runner or self.start(), self._device, self._ports.inputs
        try:
            if device is None:
                found = runner(dict(zip(names, map(on_host, tensors), strict=True)))
            else:
                taken, feed = [], {}  # A converted tensor must live until the call is queued.
                for name, x in zip(names, tensors, strict=True):
                    taken.append(x := as_engine_takes(name, x, self._dtypes[name], device))
                    feed[name] = DeviceView(x.data_ptr(), tuple(x.shape), None)
                found = runner.submit(feed, raw_stream(device.index), None, self._allocate)
        except Error:
            self._ports.check_shapes({name: tuple(x.shape) for name, x in zip(names, tensors, strict=True)})
            raise
        # An output whose size only the run tells is the engine's own array.
        outputs = map(found.__getitem__, self._ports.outputs)
        return [x if type(x) is Tensor else torch.as_tensor(x, device=device or "cpu") for x in outputs]

    def _allocate(self, name: str, shape: Sizes) -> tuple[Tensor, int] | None:
        """Through PyTorch's allocator, so that results follow its rules for streams and CUDA graphs."""
        if name not in self._dtypes:
            return None
        x = torch.empty(shape, dtype=self._dtypes[name], device=self._device)
        return x, x.data_ptr()

    def start(self) -> Any:
        """Loads the engine. Without a GPU that is an Error, so it is left to the first call there."""
        engine = self._load()
        specs = [(engine.inputs | engine.outputs)[name] for name in (*self._ports.inputs, *self._ports.outputs)]
        self._dtypes = {spec.name: torch.from_numpy(np.empty(0, spec.dtype)).dtype for spec in specs}
        self._runner = engine.sequence() if engine.state else engine
        return self._runner

    def reset(self) -> None:
        """For a model with state: the next call is a first frame."""
        if hasattr(self._runner, "reset"):
            self._runner.reset()

    def __getstate__(self) -> NoReturn:
        raise Error(
            "a compiled model cannot be copied or saved. Compile the model again, which takes its engine from the "
            "cache. For a file to deploy, use `export` and `build`."
        )


def as_engine_takes(name: str, x: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensor itself, if nothing needs to change."""
    if x.requires_grad:
        x = x.detach()
    if x.dtype != dtype:  # TensorRT has no FP64, and before 10 no INT64.
        wide, x = x, x.to(dtype)
        if not dtype.is_floating_point and not wide.equal(x.to(wide.dtype)):
            raise Error(f"'{name}' holds values that do not fit the engine's {dtype}.")
    return (x if x.device == device else x.to(device)).resolve_neg().contiguous()
