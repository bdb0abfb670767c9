"""python -m benchmarks.sequences ENGINE [SHAPES...]

What a frame of `Engine.sequence()` costs beside the engine's bare CUDA graph, at each of the shapes, in microseconds.
It needs no PyTorch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
from cuda.bindings import driver

import trtconv
from trtconv.device import cuda
from trtconv.device.device_array import upload
from trtconv.profiles import parse_shapes
from trtconv.runtime.measure import WARM_UP_CALLS, input_to_time, to_device
from trtconv.signature import Sizes

ROUNDS, CALLS = 7, 50
Calls = Mapping[str, Callable[[], object]]


def medians(calls: Calls, wait: Callable[[], object], queued: int = 1, with_wait: bool = True) -> dict[str, float]:
    """Microseconds a call. It waits for the GPU after each `queued` calls."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):  # Taking turns spreads any drift over all.
        for name, call in calls.items():
            for _ in range(CALLS // queued):
                start = time.perf_counter()
                for _ in range(queued):
                    call()
                called = time.perf_counter()
                wait()
                times[name].append(1e6 * ((time.perf_counter() if with_wait else called) - start) / queued)
    return {name: round(statistics.median(values), 1) for name, values in times.items()}


def measure(engine: trtconv.Engine, shapes: Mapping[str, Sizes]) -> dict[str, dict[str, float]]:
    """The bare graph starts from the state that the sequence has reached, so their results must be equal."""
    sequence = engine.sequence()
    arrays = input_to_time(engine, None, shapes, sequence=False).arrays
    inputs = to_device(engine, arrays)
    frame = {name: inputs[name] for name in sequence.inputs}
    targets = {name: upload(np.zeros_like(array)) for name, array in engine(arrays).items()}
    stream = cuda.new_stream(cuda.Context.current(), engine, blocking=False)
    cuda.check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    engine(inputs, stream=stream, outputs=targets)
    graph = cuda.check(driver.cuGraphInstantiate(cuda.check(driver.cuStreamEndCapture(stream)), 0))
    cuda.check(driver.cuGraphLaunch(graph, stream))
    for _ in range(WARM_UP_CALLS + 1):
        results = sequence(frame, stream=stream)
    driver.cuStreamSynchronize(stream)
    for name in sequence.outputs:
        np.testing.assert_array_equal(results[name], targets[name])

    def wait() -> None:
        driver.cuStreamSynchronize(stream)

    calls = {"graph": lambda: driver.cuGraphLaunch(graph, stream), "sequence": lambda: sequence(frame, stream=stream)}
    return {
        "queued": medians(calls, wait, CALLS),
        "waiting": medians(calls, wait),
        "host": medians(calls, wait, with_wait=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("shapes", nargs="*", default=[None], help="such as frame:1x1x360x640")
    arguments = parser.parse_args()
    engine = trtconv.Engine(arguments.engine, contexts=1)
    with cuda.Context.current():
        for text in arguments.shapes:
            print(text or "", json.dumps(measure(engine, parse_shapes([text] if text else []))), flush=True)


if __name__ == "__main__":
    main()
