"""What a build gains by timing a layer's kernels, on layers that are drawn anew on each run."""

import itertools
import random
import time

import onnx_ir as ir
import torch

from benchmarks.random_layers import RandomLayers
from benchmarks.timing import EngineLaunch, Row, Rows, replayed
from trtconv import native
from trtconv.building.kernel_timer import KernelTimer, Plugin
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv_torch.calls import Call


def _time(launch: EngineLaunch, tactic: native.Tactic | None) -> float:
    try:
        return replayed(lambda: launch(tactic), 300)
    except Error:
        return float("inf")


def _measure(name: str, call: Call, timer: KernelTimer) -> Row:
    """The best is sought anew, from CUDA graphs."""
    launch, start = EngineLaunch(call), time.monotonic()
    held = zip(call.present, launch.tensors, strict=False)
    inputs = [(port, ir.DataType(x.type), tuple(x.shape[: x.rank])) for (port, _), x in held]
    chosen = timer.quickest(Plugin(call.operator, launch.attributes, inputs))
    seconds = time.monotonic() - start
    with native.watching_choices() as choices:
        launch()
    kernels = [kernel for kernel, cost in choices[0].costs.items() if cost is not None]
    tactics = [native.Tactic(columns, kernel=kernel) for kernel, columns in itertools.product(kernels, (0, 64, 256))]
    row: Row = {"name": name, "ours": _time(launch, chosen), "cost_model": _time(launch, None), "seconds": seconds}
    return row | {"best": min(row["ours"], row["cost_model"], *(_time(launch, tactic) for tactic in tactics))}


def against_the_best(count: int = 40) -> Rows:
    pick = random.Random()
    with cuda.Context.current():
        timer = KernelTimer()
        for name in itertools.islice(itertools.cycle(("conv", "deform_conv")), count):
            call = RandomLayers(pick, 2 ** pick.randint(17, 22), torch.float16, "cuda").call(name)
            yield _measure(f"{name} {[tuple(x.shape) for _, x in call.present[:3]]}", call, timer)
