"""Sequences of a CPU model and of an engine keep their streams apart, and survive a frame that fails."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtconv
from tests.support import graphs, stateful
from trtconv.device import cuda
from trtconv.device.device_array import upload
from trtconv.runtime.loading import load_runnable
from trtconv.runtime.sequence import run_frames

SHAPES = {"x": ((1, 4), (2, 4), (8, 4))}


def built(folder, **options):
    trtconv.build(stateful.write_model(folder, **options), folder / "stream.engine", "fp32", SHAPES)
    return folder / "stream.engine"


@pytest.fixture
def model(device, tmp_path):
    return load_runnable(stateful.write_model(tmp_path) if device == "cpu" else built(tmp_path))


def follow(sequence, stream, frames=6):
    for _ in range(frames):
        x, want = stream.frame()
        np.testing.assert_array_equal(sequence(x=x)["y"], want)


def test_a_sequence_hides_its_state_and_starts_again_at_any_size(model):
    sequence = model.sequence()
    assert (list(sequence.inputs), sorted(sequence.outputs)) == (["x"], ["check__overflow", "y"])
    for rows in (2, 5, 1):
        follow(sequence, stateful.Stream(rows, rows))
        sequence.reset()


def test_a_call_that_fails_leaves_the_state(model):
    sequence, stream = model.sequence(), stateful.Stream(0)
    x = np.ones((2, 4), np.float32)
    wrong = [{"x": x * stateful.TOO_LARGE}, {"x": x[:, :3]}, {}, {"x": x, "sum__state": x}]
    for inputs in (*wrong, *wrong, {"x": x[:1]}):
        with pytest.raises(trtconv.Error):
            sequence(inputs)
        follow(sequence, stream, 1)


def test_a_plain_call_must_be_given_the_state(model):
    x = np.ones((2, 4), np.float32)
    with pytest.raises(trtconv.Error, match=r"keeps state between frames.*lacks 'sum__state', 'count__state'"):
        model(x=x)
    assert (model(x=x, sum__state=2 * x, count__state=[4])["y"] == 7).all()


def test_eight_sequences_in_eight_threads_give_the_bits_of_each_alone(model):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: follow(model.sequence(), stateful.Stream(seed, 1 + seed % 3), 50), range(8)))


@pytest.mark.parametrize("arrays", [{"x": np.zeros((0, 2, 4))}, {"x": np.float32(1)}, {"x": np.zeros((3, 4))}, {}])
def test_arrays_without_frames_are_refused(arrays, tmp_path):
    with pytest.raises(trtconv.Error, match="first axis"):
        run_frames(load_runnable(stateful.write_model(tmp_path)).sequence(), arrays)


def test_the_command_runs_along_the_first_axis(tmp_path):
    stream = stateful.Stream(0)
    x, want = map(np.stack, zip(*(stream.frame() for _ in range(5)), strict=True))
    np.save(tmp_path / "in.npy", x)
    command = [sys.executable, "-m", "trtconv", "run", stateful.write_model(tmp_path), "--sequence"]
    subprocess.run([*command, "--inputs", tmp_path / "in.npy", "-o", tmp_path / "out.npz"], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], want)


def test_the_state_s_profile_follows_the_inputs_and_its_names_reach_the_engine(tmp_path):
    plan = built(tmp_path).read_bytes()
    assert all(name in plan for name in (b"sum__state", b"sum__next", b"trtconv.shape_limits:"))


@pytest.mark.gpu
def test_one_context_holds_the_graphs_of_many_sequences(tmp_path):
    engine = trtconv.Engine(built(tmp_path), contexts=1)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: follow(engine.sequence(), stateful.Stream(seed), 50), range(8)))
    assert engine._pool.graph_count() >= 2
    sequences = [(engine.sequence(), stateful.Stream(seed)) for seed in range(20)]
    for _ in range(6):
        for sequence, stream in sequences:
            follow(sequence, stream, 1)
    assert engine._pool.graph_count() >= 40


@pytest.mark.gpu
@pytest.mark.parametrize("contexts", [1, 4])
def test_threads_give_the_bits_of_each_alone_with_a_plugin_in_fp16(contexts, tmp_path):
    text = """g (float[1,64,24,24] x, float[1,18,24,24] offset, float[1,64,24,24] h__state)
        => (float[1,64,24,24] y, float[1,64,24,24] h__next) {
        aligned = DeformConv<pads=[1,1,1,1]>(h__state, w, offset)
        h__next = Add(aligned, x)
        y = DeformConv<pads=[1,1,1,1]>(h__next, w, offset)
    }"""
    model = graphs.write(tmp_path / "m.onnx", text, w=graphs.random_arrays(w=(64, 64, 3, 3))["w"] / 30)
    trtconv.build(model, tmp_path / "m.engine", "fp16")
    clips = [graphs.random_arrays(seed, x=(30, 1, 64, 24, 24), offset=(30, 1, 18, 24, 24)) for seed in range(8)]
    plain = trtconv.Engine(tmp_path / "m.engine", cuda_graphs=False)
    alone = [run_frames(plain.sequence(), clip)["y"] for clip in clips]
    engine = trtconv.Engine(tmp_path / "m.engine", contexts=contexts)
    sequences = [engine.sequence() for _ in clips]
    with ThreadPoolExecutor(8) as threads:
        together = [outputs["y"] for outputs in threads.map(run_frames, sequences, clips)]
    assert np.isfinite(alone).all() and engine._pool.graph_count() >= 16
    np.testing.assert_array_equal(together, alone)


@pytest.mark.gpu
def test_frames_on_the_device_follow_each_other_across_streams(tmp_path):
    engine, context = trtconv.Engine(built(tmp_path, flag=False)), cuda.Context.current()
    sequence, stream = engine.sequence(), stateful.Stream(0)
    with context:
        handles = [cuda.new_stream(context, engine, blocking=False) for _ in range(2)]
    for _ in range(2):
        frames = [(upload(x), want) for x, want in (stream.frame() for _ in range(20))]
        results = [sequence(x=x, stream=handles[index % 2])["y"] for index, (x, _) in enumerate(frames)]
        sequence.reset()
        stream.reset()
        np.testing.assert_array_equal([each.numpy() for each in results], [want for _, want in frames])
