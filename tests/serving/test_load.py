import http.client
import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.serving import support
from tests.serving.support import document, lookup_case, triton_inputs

CLIENTS = 32
FAULTS = [
    (lambda inputs: {"x": inputs["x"]}, "'index' is missing"),
    (lambda inputs: inputs | {"x": inputs["x"].astype(np.float64)}, "takes FP32"),
    (lambda inputs: inputs | {"x": inputs["x"].ravel()}, "'x' has shape"),
    (lambda inputs: inputs | {"index": inputs["index"] + 10}, "out of data bounds"),
]


def send(server, numbers):
    with server.client() as client:
        for number in numbers:
            inputs, want = lookup_case(number, 1 + number % 3, (3, 16, 512)[number % 7 % 3])
            if number % 25 == 0:
                spoil, cause = FAULTS[number // 25 % len(FAULTS)]
                with pytest.raises(InferenceServerException, match=f"400.*{cause}"):
                    client.infer("lookup", triton_inputs(spoil(inputs)))
                continue
            reply = client.infer("lookup", triton_inputs(inputs, binary=number % 11 != 0), request_id=str(number))
            assert reply.get_response()["id"] == str(number)
            assert np.array_equal(reply.as_numpy("y"), want)
            assert np.array_equal(reply.as_numpy("echo"), inputs["index"])


def test_20000_requests_of_32_clients_are_answered_rightly_in_flat_memory(lookup):
    with support.serving(lookup, "--max-batch", 16, "--workers", 2) as server, ThreadPoolExecutor(CLIENTS) as pool:
        memory = []
        for start, end in [(0, 4000), (4000, 20_000)]:
            list(pool.map(send, [server] * CLIENTS, [range(start + first, end, CLIENTS) for first in range(CLIENTS)]))
            memory.append(server.metric("process_resident_memory_bytes"))
        assert server.metric("trtconv_requests_total", status="200") == 19_200
        assert server.metric("trtconv_requests_total", status="400") == 800
        assert server.metric("trtconv_queued_requests") == 0
        assert server.metric("trtconv_batch_requests_sum") > server.metric("trtconv_batch_requests_count")
        assert 0 < memory[1] < memory[0] + 4 * 2**20
        assert server.errors() == ""


# The command, which at its end prints how many requests it gave to the model.
COUNTING = """
import atexit, sys
from trtconv.cli import main
from trtconv.serving.scheduler import Scheduler
accepted, submit = [], Scheduler.submit
Scheduler.submit = lambda self, arrays: accepted.append(1) or submit(self, arrays)
atexit.register(lambda: print(len(accepted)))
main()
"""


def test_sigterm_under_load_answers_every_accepted_request(lookup):
    answered, started = [], threading.Barrier(CLIENTS + 1, timeout=60)

    def keep_sending(first):
        with server.connect() as connection:
            for turn in itertools.count():
                inputs, want = lookup_case(first + CLIENTS * turn)
                try:
                    connection.request("POST", server.infer_path, json.dumps(document(inputs)))
                    reply = connection.getresponse()
                except (ConnectionError, http.client.BadStatusLine):
                    return
                body = json.load(reply)
                if reply.status == 503:
                    return
                assert body["outputs"][0]["data"] == want.ravel().tolist()
                answered.append(first)
                if turn == 0:
                    started.wait()

    with (
        support.serving(lookup, "--max-batch", 8, program=("-c", COUNTING)) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = pool.map(keep_sending, range(CLIENTS))
        started.wait()
        support.wait_until(lambda: len(answered) > 1000)
        server.process.send_signal(signal.SIGTERM)
        list(clients)
        assert server.process.wait(60) == 0
        assert int(server.process.stdout.read()) == len(answered)
        assert server.errors() == ""


def refuses_connections(server):
    try:
        server.request("GET", "/v2/health/live")
    except ConnectionError:
        return True
    return False


def test_the_drain_waits_for_a_slow_upload_and_a_large_reply(lookup):
    inputs, want = lookup_case(0, 2, 400_000)
    body = json.dumps(document(inputs)).encode()
    with support.serving(lookup) as server, server.connect() as connection:
        connection.request("POST", server.infer_path, body[:10], {"Content-Length": len(body)})
        support.wait_until(lambda: server.metric("trtconv_queued_requests") == 1)
        server.process.send_signal(signal.SIGTERM)
        support.wait_until(lambda: refuses_connections(server))
        server.process.send_signal(signal.SIGTERM)
        connection.send(body[10:])
        assert json.load(connection.getresponse())["outputs"][0]["data"] == want.ravel().tolist()
        assert server.process.wait(60) == 0
