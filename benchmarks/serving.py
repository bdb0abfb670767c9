"""python -m benchmarks.serving [--json FILE]

What `Engine` adds to a bare graph launch, and what `--max-batch` does for a small model. It needs no PyTorch.
"""

import argparse
import contextlib
import json
import multiprocessing
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from cuda.bindings import driver

import trtconv
from trtconv.arrays import Array
from trtconv.building.backend import get_backend
from trtconv.device import cuda
from trtconv.device.device_array import upload
from trtconv.files import write_json
from trtconv.runtime.measure import wall_milliseconds

CHANNELS, SIDE, MAX_BATCH = 16, 8, 32
SHAPES = {"x": (CHANNELS, SIDE, SIDE), "offset": (18, SIDE, SIDE)}
GENERATORS, CONNECTIONS = 4, 16  # Processes, and each one's connections.
WARM_UP_SECONDS, SECONDS = 1.0, 1.5
TOLERANCE = 1e-3
SERVERS = {
    "unbatched": (),
    "unbatched_4_workers": ("--workers", "4"),
    "batched": ("--max-batch", str(MAX_BATCH)),
}
Case = tuple[bytes, Array]  # An HTTP request, and the output that its reply must hold.


def write_model(path: Path, depth: int) -> Path:
    """A deep, narrow stack of 3x3 deformable layers with ReLU. One image leaves most of a GPU idle."""
    helper, generator, layers, weights = onnx.helper, np.random.default_rng(0), [], []
    names = ["x", *(f"x{index}" for index in range(1, depth)), "y"]
    for index in range(depth):
        weight = generator.standard_normal((CHANNELS, CHANNELS, 3, 3)) * (3 / (9 * CHANNELS)) ** 0.5
        weights.append(onnx.numpy_helper.from_array(weight.astype(np.float32), f"w{index}"))
        layers += [
            helper.make_node("DeformConv", [names[index], f"w{index}", "offset"], [f"c{index}"], pads=[1] * 4),
            helper.make_node("Relu", [f"c{index}"], [names[index + 1]]),
        ]
    x, offset, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", *shape])
        for name, shape in (*SHAPES.items(), ("y", SHAPES["x"]))
    )
    graph = helper.make_graph(layers, "deep", [x, offset], [y], weights)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path


def build(folder: Path, name: str, depth: int) -> Path:
    shapes = {port: [(rows, *shape) for rows in (1, 1, MAX_BATCH)] for port, shape in SHAPES.items()}
    path = folder / f"{name}.engine"
    trtconv.build(write_model(folder / f"{name}.onnx", depth), path, "fp32", shapes, progress=False)
    return path


def image(seed: int) -> dict[str, Array]:
    generator = np.random.default_rng(seed)
    arrays = {name: generator.standard_normal((1, *shape), np.float32) for name, shape in SHAPES.items()}
    return arrays | {"offset": arrays["offset"] / 4}


def relative_error(got: Array, want: Array) -> float:
    return float(np.linalg.norm(got.ravel() - want.ravel()) / np.linalg.norm(want.ravel()))


def overhead(engine: trtconv.Engine) -> dict[str, float]:
    """Medians in microseconds, of the call alone and of the call with a wait for its result."""
    want = engine(image(0))["y"]
    inputs, target = {name: upload(array) for name, array in image(0).items()}, upload(np.zeros_like(want))
    with cuda.Context.current():
        stream = cuda.check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        handle = int(stream)
        cuda.check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        engine(inputs, stream=handle, outputs={"y": target})
        graph = cuda.check(driver.cuGraphInstantiate(cuda.check(driver.cuStreamEndCapture(stream)), 0))
        calls: dict[str, Callable[[], object]] = {
            "bare": lambda: driver.cuGraphLaunch(graph, stream),
            "engine": lambda: engine(inputs, stream=handle),
        }
        times: dict[str, list[float]] = {f"{name}_{end}_us": [] for name in calls for end in ("call", "done")}
        for _ in range(10):  # Taking turns spreads any drift over both.
            for name, call in calls.items():
                for _ in range(300):
                    start = time.perf_counter()
                    call()
                    called = time.perf_counter()
                    driver.cuStreamSynchronize(stream)
                    done = time.perf_counter()
                    times[f"{name}_call_us"].append(1e6 * (called - start))
                    times[f"{name}_done_us"].append(1e6 * (done - start))
        results = target.numpy(), engine(inputs, stream=handle)["y"].numpy()
    row = {name: statistics.median(values) for name, values in times.items()}
    added = {f"added_{end}_us": row[f"engine_{end}_us"] - row[f"bare_{end}_us"] for end in ("call", "done")}
    return row | added | {"error": float(np.max([relative_error(result, want) for result in results]))}


def http_request(model: str, arrays: dict[str, Array]) -> bytes:
    entries = [
        {"name": name, "shape": array.shape, "datatype": "FP32", "parameters": {"binary_data_size": array.nbytes}}
        for name, array in arrays.items()
    ]
    header = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([header, *(array.tobytes() for array in arrays.values())])
    lengths = f"Content-Length: {len(body)}\r\nInference-Header-Content-Length: {len(header)}"
    return f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n{lengths}\r\n\r\n".encode() + body


def whole_body(received: bytes) -> bytes | None:
    head, found, body = received.partition(b"\r\n\r\n")
    if not found or len(body) < int(head.lower().split(b"\r\ncontent-length:")[1].split()[0]):
        return None
    if head.split()[1] != b"200":
        raise RuntimeError(f"the server answered {body!r}")
    return body


def generate_load(port: int, cases: list[Case], start: float) -> tuple[list[float], float]:
    """Keeps one request open on each connection. Gives the latencies from `start` on, and the largest error."""
    latencies, errors = [], []
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for request, want in cases:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            state = {"socket": connection, "request": request, "want": want, "got": b"", "sent": time.monotonic()}
            selector.register(connection, selectors.EVENT_READ, state)
            connection.sendall(request)
        while selector.get_map():
            ready = selector.select(30)
            if not ready:
                raise RuntimeError("the server does not answer")
            for key, _ in ready:
                each = key.data
                if not (chunk := each["socket"].recv(2**16)):
                    raise RuntimeError("the server closed a connection")
                each["got"] += chunk
                if (body := whole_body(each["got"])) is None:
                    continue
                now = time.monotonic()
                if now < start + SECONDS:
                    each["socket"].sendall(each["request"])
                    if now >= start:
                        latencies.append(now - each["sent"])
                else:
                    selector.unregister(each["socket"])
                each["got"], each["sent"] = b"", now
                errors.append(relative_error(np.frombuffer(body[-each["want"].nbytes :], np.float32), each["want"]))
    return latencies, float(np.max(errors))


@contextlib.contextmanager
def server(model: Path, options: tuple[str, ...]) -> Iterator[Callable[[], int]]:
    """Gives a function that waits for the port."""
    command = [sys.executable, "-m", "trtconv", "serve", str(model), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def port() -> int:
            if not process.stdout or not (line := process.stdout.readline()):
                sys.exit("The server did not start.")
            return int(line.rpartition(":")[2])

        try:
            yield port
        finally:
            process.kill()


def throughput(path: Path, model: Callable[..., dict[str, Any]], generators: Executor) -> dict[str, dict[str, float]]:
    rows = {}
    with contextlib.ExitStack() as stack:
        starting = {name: stack.enter_context(server(path, options)) for name, options in SERVERS.items()}
        images = map(image, range(GENERATORS * CONNECTIONS))
        cases = [(http_request(path.stem, arrays), model(arrays)["y"]) for arrays in images]
        for name, port in {name: wait() for name, wait in starting.items()}.items():
            start = time.monotonic() + WARM_UP_SECONDS
            runs = [generators.submit(generate_load, port, cases[k::GENERATORS], start) for k in range(GENERATORS)]
            latencies = np.concatenate([run.result()[0] for run in runs])
            rows[name] = {
                "requests_per_second": len(latencies) / SECONDS,
                **{f"p{share}_ms": 1000 * float(np.percentile(latencies, share)) for share in (50, 99)},
                "error": float(np.max([run.result()[1] for run in runs])),
            }
    return rows


def show(name: str, row: dict[str, float]) -> None:
    print(f"{name}: " + " ".join(f"{key}={value:.4g}" for key, value in row.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures Engine's overhead and the gain from batching.")
    parser.add_argument("--json", default="build/serving.json")
    parser.add_argument("--layers", type=int, default=128, help="of the model that is served")
    arguments = parser.parse_args()
    if not cuda.has_gpu():
        parser.error("the benchmark needs a GPU")
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(GENERATORS, spawning) as generators:
        for _ in range(GENERATORS):  # They start while the engines are built.
            generators.submit(time.sleep, 0.1)
        shallow, deep = build(Path(folder), "shallow", 1), build(Path(folder), "deep", arguments.layers)
        added = overhead(trtconv.Engine(shallow))
        show("overhead", added)
        engine, one = trtconv.Engine(deep), image(0)
        alone = statistics.median(wall_milliseconds(lambda: engine(one), 0.1))
        show("one image without a server", {"ms": alone})
        served = throughput(deep, engine, generators)
    for name, row in served.items():
        show(name, row)
    gain = served["batched"]["requests_per_second"] / served["unbatched"]["requests_per_second"]
    print(f"Engine adds {added['added_done_us']:.1f} us (target: at most 30). Batching gives {gain:.2f}x (at least 2).")
    machine = {"gpu": cuda.Context.current().describe()[0], "tensorrt": get_backend().name}
    load = {
        "layers": arguments.layers,
        "alone_ms": alone,
        "shapes": SHAPES,
        "clients": GENERATORS * CONNECTIONS,
        "max_batch": MAX_BATCH,
    }
    write_json(arguments.json, machine | {"overhead": added, "load": load, "throughput": served, "batching_gain": gain})
    if not all(row["error"] <= TOLERANCE for row in (added, *served.values())):
        sys.exit("A result is beyond its tolerance.")


if __name__ == "__main__":
    main()
