import copy
import gzip
import json
import random
import socket

import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from tests.serving import support
from tests.serving.support import document, lookup_case, triton_inputs
from tests.support import graphs, small_engine
from trtconv.serving.protocol import HEADER_LENGTH

LIMIT = 2**21


@pytest.fixture(scope="module")
def server(lookup):
    with support.serving(lookup, "--max-batch", 8, "--max-request-bytes", LIMIT) as server:
        yield server
        assert server.errors() == ""


def test_health_and_metadata(server):
    with server.client() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("lookup") and client.is_model_ready("lookup", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("lookup", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        config = client.get_model_config("lookup")
        assert [(port["name"], port["data_type"]) for port in config["input"]] == [
            ("x", "TYPE_FP32"),
            ("index", "TYPE_INT64"),
        ]
        assert len(config["output"][0]["dims"]) == (1 if config["max_batch_size"] else 2)
        json_format.ParseDict(config, model_config_pb2.ModelConfig())
        assert client.get_model_metadata("lookup")["inputs"] == [
            {"name": "x", "datatype": "FP32", "shape": [-1, -1]},
            {"name": "index", "datatype": "INT64", "shape": [-1]},
        ]
        with pytest.raises(InferenceServerException, match="This server has 'lookup'"):
            client.infer("other", triton_inputs(lookup_case(0)[0]))
        with pytest.raises(InferenceServerException, match="no endpoint"):
            client.get_model_repository_index()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_tritonclient(server, binary_in, binary_out, compression):
    inputs, want = lookup_case(7)
    with server.client() as client:
        reply = client.infer(
            "lookup",
            triton_inputs(inputs, binary_in)[::-1],
            "1",
            [triton.InferRequestedOutput("y", binary_out)],
            request_id="mine",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    assert np.array_equal(reply.as_numpy("y"), want)
    assert reply.as_numpy("echo") is None
    assert reply.get_response()["id"] == "mine"
    assert ("data" in reply.get_output("y")) != binary_out


@pytest.mark.parametrize("rows, width", [(0, 3), (20, 3), (2, 100_000)])
def test_empty_and_large_requests(server, rows, width):
    inputs, want = lookup_case(1, rows, width)
    with server.client() as client:
        assert np.array_equal(client.infer("lookup", triton_inputs(inputs)).as_numpy("y"), want)


def test_nested_json_after_an_expect_header_as_curl_sends_it(server):
    inputs, want = lookup_case(3)
    body = json.dumps(document(inputs)).encode()
    with server.connect() as connection:
        connection.putrequest("POST", server.infer_path)
        connection.putheader("Content-Length", len(body))
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        connection.send(body)
        assert json.load(connection.getresponse())["outputs"][0]["data"] == want.ravel().tolist()


@pytest.mark.parametrize(
    "index, change, cause",
    [
        (0, {"name": "z"}, "no input 'z'"),
        (0, {"datatype": "FP64"}, "the model takes FP32"),
        (0, {"shape": [6]}, "'x' has shape 6"),
        (0, {"shape": [2, -3]}, "whole numbers"),
        (0, {"shape": [2, 4]}, "has 6 values, but its shape needs 8"),
        (0, {"shape": [3, 2], "data": [0] * 6}, "must agree"),
        (0, {"data": [[1, 2, 3, 4], [5, 6]]}, "differ in length"),
        (0, {"data": ["1"] * 6}, "other than FP32"),
        (0, {"data": [1e300] * 6}, "do not fit in FP32"),
        (0, {"parameters": {"binary_data_size": 24}}, "both"),
        (0, {"parameters": {"shared_memory_region": "r"}}, "shared memory"),
        (1, {"name": "x"}, "given twice"),
        (1, {"data": [0.5, 1]}, "other than INT64"),
        (1, {"data": [2**63, 1]}, "do not fit in INT64"),
        (1, {"data": [10, 1]}, "out of data bounds"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, index, change, cause):
    body = document(lookup_case(0)[0])
    body["inputs"][index] |= change
    status, reply = server.post(body)
    assert status == 400
    assert cause in reply["error"]


def binary_request():
    return triton.InferenceServerClient.generate_request_body(triton_inputs(lookup_case(0)[0]))


def test_bodies_that_are_framed_wrongly(server):
    body, length = binary_request()
    for sent, headers, cause in [
        (body[:-1], {HEADER_LENGTH: length}, "only 15 left"),
        (body + b"abc", {HEADER_LENGTH: length}, "3 bytes that belong to no input"),
        (body, {HEADER_LENGTH: -1}, "must be a number"),
        (body, {}, "not JSON"),
        (b"[" * 100_000, {}, "not JSON"),
        (b'{"inputs": []}', {}, "is missing"),
        (body, {"Content-Encoding": "gzip"}, "encoding"),
    ]:
        status, reply = server.post(sent, headers)
        assert (status, cause in reply["error"]) == (400, True), reply


def test_the_limit_on_size_holds_however_the_body_comes(server):
    large = bytes(LIMIT + 1)
    for body, headers in [(large, {}), (iter([large]), {}), (gzip.compress(large), {"Content-Encoding": "gzip"})]:
        status, reply = server.post(body, headers)
        assert (status, "--max-request-bytes" in reply["error"]) == (413, True)


def test_a_client_that_leaves_gives_back_its_place(server):
    with server.connect() as connection:
        connection.request("POST", server.infer_path, b"{", {"Content-Length": 100})
        support.wait_until(lambda: server.metric("trtconv_queued_requests") == 1)
    support.wait_until(lambda: server.metric("trtconv_queued_requests") == 0)


def test_fuzzed_bodies_get_200_or_400(server):
    generator, good = random.Random(0), document(lookup_case(0)[0]) | {"id": "a", "outputs": [{"name": "y"}]}
    odd = [
        None,
        True,
        -1,
        0,
        2,
        2**31,
        10**400,
        0.5,
        float("nan"),
        "",
        "x",
        "\ud800",
        [],
        [[]],
        [0, 0],
        {},
        {"name": []},
    ]
    (body, length), statuses = binary_request(), set()
    for _ in range(600):
        changed = node = copy.deepcopy(good)
        while True:
            key = generator.choice([*node, "parameters"] if isinstance(node, dict) else range(len(node)))
            if key == "parameters" or not isinstance(node[key], dict | list) or generator.random() < 0.2:
                break
            node = node[key]
        node[key] = generator.choice(odd)
        statuses.add(server.post(changed)[0])
        damaged = bytearray(body)
        start = generator.randrange(len(body))
        damaged[start : start + generator.randrange(3)] = generator.randbytes(generator.randrange(3))
        statuses.add(server.request("POST", server.infer_path, damaged, {HEADER_LENGTH: length})[0])
    assert statuses == {200, 400}


def test_every_datatype_and_a_scalar(tmp_path):
    types = {"bool": bool, "uint8": np.uint8, "int32": np.int32, "float16": np.float16, "double": np.float64}
    arrays = {f"a_{name}": np.array([0, 1, 100]).astype(dtype) for name, dtype in types.items()}
    arrays["s"] = np.array(2.5, np.float32)
    ports = [f"{name}[3] a_{name}" for name in types] + ["float s"]
    copies = " ".join(f"{name}_out = Identity({name})" for name in arrays)
    text = f"g ({', '.join(ports)}) => ({', '.join(port + '_out' for port in ports)}) {{ {copies} }}"
    with support.serving(graphs.write(tmp_path / "my model.onnx", text)) as server, server.client() as client:
        for binary in (True, False):
            outputs = [triton.InferRequestedOutput(f"{name}_out", binary) for name in arrays]
            reply = client.infer("my model", triton_inputs(arrays, binary), outputs=outputs)
            for name, array in arrays.items():
                np.testing.assert_array_equal(reply.as_numpy(f"{name}_out"), array, strict=True)


def test_the_sample_client_on_a_deformable_model(tmp_path):
    inputs, want = small_engine.case()
    np.savez(tmp_path / "in.npz", **inputs)
    with support.serving(small_engine.write_model(tmp_path)) as server:
        arguments = ("small", "--url", server.address, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
        done = support.run(support.SAMPLES / "triton_client/client.py", *arguments)
    assert done.returncode == 0, done.stderr
    graphs.assert_same([np.load(tmp_path / "out.npz")["y"]], [want])


def test_a_point_cloud_is_cut_to_its_rows_and_an_overflow_is_refused(tmp_path):
    points = np.repeat(np.arange(6, dtype=np.float32)[:, None] + 0.5, 4, 1)
    with support.serving(support.write_cloud(tmp_path)) as server, server.client() as client:
        with pytest.raises(InferenceServerException, match=r"400.*needs 6 rows"):
            client.infer("cloud", triton_inputs({"points": points[None]}))
        reply = client.infer("cloud", triton_inputs({"points": points[None, :3]}))
    assert np.array_equal(reply.as_numpy("features"), points[:3])


def test_mistakes_at_the_start_end_in_status_2(lookup, tmp_path):
    fixed = graphs.write(tmp_path / "fixed.onnx", "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ((lookup, "--port", taken.getsockname()[1]), "cannot listen"),
            ((fixed, "--port", 0, "--max-batch", 4), "dynamic first axis"),
        ]:
            done = support.run("-m", "trtconv", "serve", *arguments)
            assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)
