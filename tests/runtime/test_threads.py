"""Builds in several threads. A freeze would take pytest along, so they run in a process of their own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trtconv.building.backend import get_backend
from trtconv.building.builders import BuilderPool

SCRIPT = """
import sys, tempfile, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import trtconv
from tests.support import graphs, small_engine
from trtconv.device import cuda

together = threading.Barrier(4)

def build(number):
    with tempfile.TemporaryDirectory() as folder:
        together.wait() if number < 4 else time.sleep(0.5)
        engine, (inputs, want) = small_engine.build(Path(folder)), small_engine.case(seed=number)
        if cuda.has_gpu():
            graphs.assert_same([trtconv.Engine(engine, cuda_graphs=False)(inputs)["y"]], [want])
        return engine.stat().st_size > 0

with ThreadPoolExecutor(5) as pool:
    print(sum(pool.map(build, range(5))))
"""


@pytest.mark.parametrize("attempt", ["anywhere", *(pytest.param(n, marks=pytest.mark.gpu) for n in (2, 3))])
def test_four_builds_at_once_and_a_latecomer_end(attempt):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment, timeout=300)
    assert (done.returncode, done.stdout) == (0, "5\n"), done.stderr[-3000:]


def test_no_builder_is_made_or_destroyed_while_another_works():
    working, events, together = set(), [], threading.Barrier(8)

    class Builder:
        def __init__(self):
            events.append(("made", len(working)))

        def __del__(self):
            events.append(("destroyed", len(working)))

    def work(builder):
        assert builder not in working
        working.add(builder)
        threading.Event().wait(0.001)
        working.remove(builder)
        raise LookupError

    def user(number):
        together.wait()
        failures = []
        for _ in range(20):
            with pytest.raises(LookupError) as failure:
                pool.use(number % 2, work)
            failures.append(failure)  # A traceback that is kept must not keep the builder.
        return failures

    pool = BuilderPool(Builder, threading.RLock())
    with ThreadPoolExecutor(8) as threads:
        failures = list(threads.map(user, range(8)))
    assert len(failures) == 8
    assert events.count(("made", 0)) == events.count(("destroyed", 0)) == len(events) / 2 > 0


def test_each_thread_keeps_the_cause_of_its_own_failure():
    backend, together = get_backend(), threading.Barrier(4)
    backend.take_errors()

    def fail(number):
        def work(builder):
            flags = 1 << int(backend.trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH) if backend.is_8 else 0
            network = builder.create_network(flags)
            for _ in range(2):
                network.add_input(f"twice{number}", backend.trt.float32, (1,))

        backend.with_builder(work)
        together.wait()
        return backend.take_errors()

    with ThreadPoolExecutor(4) as pool:
        causes = list(pool.map(fail, range(4)))
    assert "it gave no reason." not in causes
    assert backend.take_errors() == "it gave no reason."
