"""The adapter libraries of TensorRT 10 and 11."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import stored
from tests.support.examples import BY_NAME, as_list, example, example_call
from tests.support.kernels import (
    ARITHMETICS,
    DTYPES,
    TOLERANCES,
    arithmetic_of,
    assert_close,
    launched_as,
)
from tests.support.plugin_host import Host, lean_library
from trtconv import native
from trtconv_torch.library import torch_op

ROOT = Path(__file__).parents[2]


def python(*arguments):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}
    )


@pytest.mark.parametrize("major", [10, 11])
@pytest.mark.parametrize(
    "steps", ["dlopen,dlopen", "loadLibrary,loadLibrary again", "dlopen,loadLibrary", "loadLibrary,dlopen"]
)
def test_every_creator_survives_storing_in_a_lean_tensorrt(major, steps):
    done = python(Path(__file__).with_name("lean_process.py"), lean_library(major), major, steps)
    assert done.returncode == 0, done.stderr[-2000:]
    assert f"checked {len(stored.plugins())}" in done.stdout


@pytest.mark.parametrize(("major", "adapter", "message"), [
    (10, "trt11", "is for TensorRT 11, but the process has TensorRT 10. Load libtrtconv_trt10.so"),
    (11, "trt8", "is for TensorRT 8, but the process has TensorRT 11"),
    (11, "rtx", "is for TensorRT-RTX 1, but the process has TensorRT 11"),
    (None, "trt8", "no TensorRT"),
])  # fmt: skip
def test_another_tensorrt_is_refused_by_name(major, adapter, message):
    libraries = [*([lean_library(major)] if major else []), native.library_path(f"trtconv_{adapter}")]
    done = python("-c", "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]]", *libraries)
    assert done.returncode == 0
    assert message in done.stderr


@pytest.fixture(scope="module")
def host():
    """With its own registry, since the lean runtime cannot run a plugin outside an engine."""
    if any(sys.modules.get(name) for name in ("tensorrt", "tensorrt_rtx")):
        pytest.skip("this process has a TensorRT already")
    host = Host(11)
    ctypes.CDLL(str(native.library_path("trtconv_trt11")))
    return host


@pytest.mark.gpu
@pytest.mark.parametrize("version", ["1", "v2"], ids=["IPluginV3", "IPluginV2DynamicExt"])
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("name", BY_NAME)
def test_enqueue_in_tensorrts_order(host, name, arithmetic, version):
    creator, dtype = host.creator(BY_NAME[name].node_type, version), DTYPES[arithmetic]
    # Engines of release 0.1 hold tactics for these two, which offer none now.
    tactics = list(range(9)) if name in ("masked_conv", "sparse_conv") else [0]

    def start(launch):
        built = host.build(creator, launch.attributes, launch.tensors)
        assert built.workspace_bytes < launch.workspace.nbytes
        if tactics == [0]:
            tactics.extend(built.tactics[: built.tactic_count])
        host.run(
            creator,
            built.blob,
            launch.tensors,
            launch.number,
            launch.workspace.data_ptr(),
            torch.cuda.current_stream().cuda_stream,
        )

    for number in tactics:
        with arithmetic_of(arithmetic), launched_as(start=start, number=number, channels_last=dtype != torch.float32):
            results = as_list(torch_op(BY_NAME[name])(**example(name, dtype, "cuda")))
        for got, want in zip(results, example_call(name, dtype).reference(), strict=True):
            assert_close(got, want, TOLERANCES[arithmetic] if got.is_floating_point() else 0, f"tactic {number}")
