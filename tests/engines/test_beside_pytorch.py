"""Engine on PyTorch's tensors and streams, in one process."""

import importlib.util

import pytest
import torch

import trtconv
from tests.support import small_engine
from tests.support.graphs import assert_same
from tests.support.small_engine import case

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="the Python with PyTorch has no TensorRT"),
]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return trtconv.Engine(small_engine.build(tmp_path_factory.mktemp("engine")))


def tensors(inputs):
    return {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}


def test_pytorch_takes_an_output_without_a_copy(engine):
    inputs, want = case()
    result = engine(tensors(inputs))["y"]
    y = torch.as_tensor(result, device="cuda")
    assert y.data_ptr() == result.__cuda_array_interface__["data"][0]
    del result
    engine(tensors(case(seed=1)[0]))
    assert_same([y.cpu().numpy()], [want])


def test_the_engine_reads_and_writes_tensors_in_place_in_a_streams_order(engine):
    inputs, want = case()
    inputs, y, stream, results = tensors(inputs), torch.empty(want.shape, device="cuda"), torch.cuda.Stream(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(4):
            inputs["x"].mul_(2)
            assert engine(inputs, stream=stream, outputs={"y": y})["y"] is y
            results.append(y.clone())
    stream.synchronize()
    assert_same([result.cpu().numpy() for result in results], [want * 2**turn for turn in range(1, 5)])
    assert not any(context._device or context._pinned for context in engine._pool._idle)


def test_a_tensor_that_would_need_a_copy_is_refused(engine):
    inputs = tensors(case()[0])
    with pytest.raises(trtconv.Error, match="not contiguous"):
        engine(inputs | {"x": inputs["x"].contiguous(memory_format=torch.channels_last)})
    with pytest.raises(trtconv.Error, match="holds float16"):
        engine(inputs | {"x": inputs["x"].half()})
