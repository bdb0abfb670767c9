"""A real Triton, started by a package's own script, loads its configuration and answers the standard clients.

Triton's TensorRT backend is a stand-in, which computes with trtconv's CPU runner. So are `trtexec` and `nvidia-smi`.
"""

import contextlib
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from samples.triton_client.client import real_rows
from tests.serving import support
from tests.serving.packages import image_stand_ins, package
from tests.support import graphs, stateful
from trtconv.runtime.loading import load_runnable

PACKAGES = Path(sys.prefix, "triton")
TRITON = PACKAGES / "pytriton/tritonserver"
STUB = TRITON / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
pytestmark = [
    pytest.mark.skipif(
        not STUB.exists() or not sysconfig.get_config_var("Py_ENABLE_SHARED"),
        reason="needs nvidia-pytriton, which `make test` installs, and a Python with a shared library",
    ),
    pytest.mark.parametrize("protocol", [http, grpc], ids=["http", "grpc"]),
]
SERVER = f'sed -i s/KIND_GPU/KIND_CPU/ "${{1#*=}}"/*/config.pbtxt; exec "{TRITON}/bin/tritonserver" "$@"'
DEFORMABLE = """g (float[{0},8,5,6] x, float[{0},18,5,6] offset) => (float[{0},4,5,6] y) {{
    y = DeformConv<pads=[1,1,1,1]>(x, w, offset) }}"""


def compute(listener, runner, config, service):
    """Gives what an engine would: the shapes of the configuration, with zeros in the rows that are not real."""
    while True:
        with listener.accept() as backend:
            arrays = dict(np.load(io.BytesIO(backend.recv_bytes())))
            service.open.wait()
            service.batches.append(len(next(iter(arrays.values()))))
            results, message = runner(arrays), io.BytesIO()
            for port in config.output:
                shape = results[port.name].shape
                stated = [*shape[: bool(config.max_batch_size)], *port.dims]
                missing = [(0, max(want - size, 0)) for want, size in zip(stated, shape, strict=True)]
                results[port.name] = np.pad(results[port.name], missing)
            np.savez(message, **results)
            backend.send_bytes(message.getvalue())


def free_ports():
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in ("http", "grpc", "metrics")
        }
        return {name: server.getsockname()[1] for name, server in servers.items()}


@contextlib.contextmanager
def triton(source, *options):
    folder, ports, log = source.parent, free_ports(), source.with_name("log")
    config = package(source, folder / "package", *options)
    backends = {f"python/{path.name}": path for path in (*TRITON.glob("backends/python/*"), STUB)}
    for name, path in (backends | {"tensorrt/model.py": Path(__file__).with_name("triton_backend.py")}).items():
        (folder / "backends" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / "backends" / name)
    listener = Listener(family="AF_UNIX")
    settings = image_stand_ins(folder, tritonserver=SERVER) | {
        "LD_LIBRARY_PATH": f"{PACKAGES}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
        "PYTHONHOME": sys.base_prefix,
        "PACKAGES": PACKAGES,
        "RUNNER": listener.address,
    }
    command = [folder / "package/start.sh", f"--backend-directory={folder}/backends", "--allow-gpu-metrics=false"]
    for name, port in ports.items():
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    service = SimpleNamespace(name=source.stem, ports=ports, batches=[], open=threading.Event())
    service.open.set()
    threading.Thread(target=compute, args=(listener, load_runnable(source), config, service), daemon=True).start()
    with (
        log.open("w") as text,
        subprocess.Popen(command, env=settings, stdout=text, stderr=text, start_new_session=True) as process,
    ):
        try:
            support.wait_until(lambda: "Started Metrics" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield service
        finally:
            service.open.set()
            process.terminate()  # It then frees its shared memory.
            try:
                process.wait(60)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def connect(service, protocol):
    if protocol is grpc:
        return grpc.InferenceServerClient(
            f"127.0.0.1:{service.ports['grpc']}", channel_args=[("grpc.enable_http_proxy", 0)]
        )
    return http.InferenceServerClient(f"127.0.0.1:{service.ports['http']}")


def infer(service, protocol, arrays, *outputs):
    inputs = [protocol.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    for port in inputs:
        port.set_data_from_numpy(arrays[port.name()])
    with connect(service, protocol) as client:
        reply = client.infer(service.name, inputs)
    return {name: reply.as_numpy(name) for name in outputs}


def deformable(folder, batch):
    return graphs.write(folder / "deformable.onnx", DEFORMABLE.format(batch), w=(4, 8, 3, 3))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    source = deformable(tmp_path_factory.mktemp("dense"), 2)
    with triton(source) as service:
        yield service, source


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    source = deformable(tmp_path_factory.mktemp("batched"), "n")
    shapes = ["--min-shapes", "x:1x8x5x6,offset:1x18x5x6", "--max-shapes", "x:8x8x5x6,offset:8x18x5x6"]
    with triton(source, *shapes, "--max-batch", 8) as service:
        yield service, source


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    source = support.write_cloud(tmp_path_factory.mktemp("cloud"))
    with triton(source, "--min-shapes", "points:1x1x4", "--max-shapes", "points:1x100x4") as service:
        yield service


def test_a_dense_model(dense, protocol):
    service, source = dense
    arrays = graphs.inputs_for(source)
    graphs.assert_same([infer(service, protocol, arrays, "y")["y"]], graphs.onnx_runtime(source, arrays))
    with pytest.raises(InferenceServerException, match="unexpected shape"):
        infer(service, protocol, {name: array[:1] for name, array in arrays.items()}, "y")


def test_requests_share_a_batch_and_each_gets_its_own_result(batched, protocol):
    service, source = batched
    requests = [graphs.inputs_for(source, seed) for seed in range(6)]
    service.batches.clear()
    service.open.clear()  # The first call waits, so that the other requests queue behind it.
    threading.Timer(1, service.open.set).start()
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda arrays: infer(service, protocol, arrays, "y")["y"], requests))
    graphs.assert_same(replies, [graphs.onnx_runtime(source, arrays)[0] for arrays in requests])
    assert sum(service.batches) == 12 and 2 < max(service.batches) <= 8


def test_a_point_cloud_model(cloud, protocol):
    points = np.float32([[[0.25, 0.5, 0.5, 1], [5.5, 1.5, 2.5, 7], [0.75, 0.5, 0.5, 3]]])
    reply = infer(cloud, protocol, {"points": points}, "features", "features__count", "voxels__overflow")
    assert reply["features"].shape == (4, 4)
    assert sorted(real_rows(reply)["features"].tolist()) == [[0.5, 0.5, 0.5, 2], [5.5, 1.5, 2.5, 7]]


def test_a_sequence_starts_from_the_zeros_of_its_implicit_state(tmp_path, protocol):
    """Triton gives the backend its state. Only a backend in C can hand the next one back, so one frame is run."""
    with triton(stateful.write_model(tmp_path, rows=2)) as service, connect(service, protocol) as client:
        x, want = stateful.Stream(0).frame()
        inputs = [protocol.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
        for identifier in (1, 2):
            reply = client.infer(service.name, inputs, sequence_id=identifier, sequence_start=True, sequence_end=True)
            np.testing.assert_array_equal(reply.as_numpy("y"), want)
        for options, words in (({}, "correlation ID"), ({"sequence_id": 3}, "START flag")):
            with pytest.raises(InferenceServerException, match=words):
                client.infer(service.name, inputs, **options)
