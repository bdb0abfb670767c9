"""A server in a process of its own, and its clients. Needs no PyTorch."""

import contextlib
import http.client
import json
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from tests.support import graphs

SAMPLES = Path(__file__).parents[2] / "samples"
TABLE = np.arange(10, dtype=np.float32) * 100


def write_lookup(folder):
    """Its result is exact, and an index beyond the table fails inside the model."""
    text = """g (float[n,w] x, int64[n] index) => (float[n,w] y, int64[n] echo) {
        picked = Gather(table, index)
        column = Unsqueeze(picked, axis)
        y = Add(x, column)
        echo = Identity(index)
    }"""
    return graphs.write(folder / "lookup.onnx", text, table=TABLE, axis=[1])


def lookup_case(number, rows=2, width=3):
    """Inputs that no other number has, and their `y`."""
    x = (number + np.arange(rows * width, dtype=np.float32) / 16).reshape(rows, width)
    index = (number + np.arange(rows, dtype=np.int64)) % 10
    return {"x": x, "index": index}, x + TABLE[index, None]


def write_cloud(folder):
    """It has room for four voxels."""
    text = """g (float[1,n,4] points) => (float[m,4] features) {
        ["voxels"] features, sites, count, overflow =
            trtconv.TrtconvVoxelize<spatial_shape=[8,8,8], capacity=4, version=1>(points)
    }"""
    return graphs.write(folder / "cloud.onnx", text)


def triton_inputs(arrays, binary=True):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return inputs


def document(arrays):
    return {
        "inputs": [
            {
                "name": name,
                "shape": list(array.shape),
                "datatype": np_to_triton_dtype(array.dtype),
                "data": array.tolist(),
            }
            for name, array in arrays.items()
        ]
    }


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run(*command, **options):
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=120, **options)


class Server:
    def __init__(self, process, errors, name):
        self.process, self._errors, self.name = process, errors, name
        assert select.select([process.stdout], [], [], 120)[0], "the server did not start"
        self.banner = process.stdout.readline()
        assert "http://127.0.0.1:" in self.banner, self.errors()
        self.address = self.banner.split("http://")[1].strip()
        self.infer_path = f"/v2/models/{name}/infer"

    def errors(self):
        return Path(self._errors.name).read_text()

    def client(self):
        return triton.InferenceServerClient(self.address)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=60))

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read()

    def post(self, body, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        status, reply = self.request("POST", self.infer_path, body, headers)
        return status, json.loads(reply)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@contextlib.contextmanager
def serving(model, *options, program=("-m", "trtconv")):
    command = [sys.executable, *program, "serve", str(model), "--port", "0", *map(str, options)]
    with (
        tempfile.NamedTemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            yield Server(process, errors, model.stem)
        finally:
            process.kill()
