"""The idioms of BEVFormer, Sparse4D and causal video decoders, over ten frames against PyTorch."""

import copy
import math
import types

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

import trtconv
from tests.export.programs import Program
from tests.support.graphs import assert_same, ours
from trtconv.runtime.loading import load_runnable
from trtconv_torch import export


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def assert_follows(model, path, frames, flattened):
    sequence = load_runnable(path).sequence()
    for frame in frames:
        got = sequence(dict(zip(sequence.inputs, flattened(*frame), strict=True)))
        with torch.no_grad():
            assert_same(list(got.values()), [x.numpy() for x in model(*copy.deepcopy(frame))])
    trtconv.build(path, path.with_suffix(".engine"), "fp16")


def zeros_for(path, given):
    ports = {port.name: port.type.tensor_type for port in onnx.load(path).graph.input if port.name not in given}
    dtype = onnx.helper.tensor_dtype_to_np_dtype
    return {name: np.zeros([size.dim_value for size in x.shape.dim], dtype(x.elem_type)) for name, x in ports.items()}


class BirdsEye(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.last = nn.Conv2d(4, 2, 1), {"map": None, "pose": 0}

    def forward(self, image, meta):
        image.squeeze_(0)
        pose = copy.deepcopy(meta[0]["bus"])
        if self.last["map"] is None:
            meta[0]["bus"][:] = 0
            before = image
        else:
            meta[0]["bus"] -= self.last["pose"]
            before = rotate(self.last["map"], meta[0]["bus"][-1], InterpolationMode.BILINEAR, center=[3, 3])
        x, y = (np.array([each["bus"][axis] for each in meta]) for axis in (0, 1))
        shift = image.new_tensor([np.sqrt(x**2 + y**2), np.cos(np.arctan2(y, x)) * meta[0]["scale"]])
        gains = torch.from_numpy(np.asarray(meta[0]["cameras"])).float().sum((1, 2))
        now = self.mix(torch.cat([image, before])[None])[0] + (shift[:, 0] * gains)[:, None, None]
        self.last.update(map=now.tanh(), pose=pose)
        return (now,)


def test_poses_in_numpy_and_a_map_that_turns(path):
    def frame(i):
        bus, cameras_ = np.array([600 + 1.5 * i, 1600 - i * i / 4, 11.0 * i]), [np.eye(2) * i, np.ones((2, 2))]
        return torch.randn(1, 2, 6, 6), [{"bus": bus, "cameras": cameras_, "scale": np.float32(2), "scene": "a"}]

    frames, model = [frame(i) for i in range(1, 11)], BirdsEye()
    report = export(model, frames[0], path, numpy_inputs=["bus", "cameras"], example=False)
    assert sorted(report.state) == ["last['map']", "last['pose']", "phase"]
    trtconv.convert(path, half := path.with_name("half.onnx"), precision="fp16")
    pose = {"meta_0_bus": np.float32([600.3, 1600.3, 1]), "last.pose__state": np.zeros(3, np.float32)}
    assert (
        ReferenceEvaluator(str(half)).run(["last.pose__next"], pose | zeros_for(half, pose))[0] == pose["meta_0_bus"]
    ).all()
    assert_follows(model, path, frames, lambda image, meta: (image, meta[0]["bus"], *meta[0]["cameras"]))


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(4, 1, batch_first=True)
        self.bank = types.SimpleNamespace(features=None, ids=None, meta=None, next_id=0)

    def forward(self, x, meta):
        bank, ids, keys = self.bank, x.new_full((1, 6), -1).long(), x
        if bank.features is not None:
            motion = x.new_tensor(np.stack([np.eye(4) + meta["to_ego"] @ bank.meta["to_world"]]))
            keys = bank.features @ motion * (meta["time"] - bank.meta["time"]).float()
            ids[:, :3] = bank.ids
        x = x + self.attend(x, keys, keys)[0]
        new = ids < 0
        ids[torch.where(new)] = torch.arange(new.sum()) + bank.next_id
        best = x[0, :, 0].topk(3).indices
        bank.next_id += new.sum()
        bank.features, bank.ids, bank.meta = x[:, best], ids[:, best], meta
        return x, ids


def tracked(i, start=0):
    time = torch.tensor([start + i / 2], dtype=torch.float64)
    return torch.randn(1, 6, 4), {"time": time, "to_ego": np.eye(4) / (1 + i), "to_world": np.tri(4) * i / 4}


def test_an_instance_bank_that_keeps_the_metadata_and_numbers_new_instances(path):
    frames, model = [tracked(i) for i in range(1, 11)], Tracker().eval()
    export(model, frames[0], path, numpy_inputs=["to_ego", "to_world"], check=False, example=False)
    assert_follows(model, path, frames, lambda x, meta: (x, *meta.values()))


@pytest.mark.slow
def test_a_unix_time_that_only_the_next_frame_subtracts_is_refused(path):
    def forward(m, x, time):
        y, m.time = x * (time - m.time).float(), time
        return y

    time = torch.tensor([2.0**30], dtype=torch.float64)
    with pytest.raises(trtconv.Error, match="FP64 digits of 'input_1'"):
        export(Program(forward, time=time), (torch.randn(3), time), path)


@pytest.mark.slow
def test_rotation_by_an_angle_from_a_tensor(path):
    model = Program(lambda _, x, angle: rotate(x, angle.item(), InterpolationMode.BILINEAR))
    x = torch.randn(1, 2, 7, 5)
    export(model, (x, torch.tensor([10.0])), path, input_names=["x", "angle"], check=False)
    for angle in torch.tensor([[0.0], [-33.0], [200.0]]):
        assert_same(ours(path, {"x": x, "angle": angle}), [model(x, angle).numpy()])


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda pose: 1 if pose[0] > 0 else 2, "Python needs the value"),
        (lambda pose: math.floor(pose[0]), "Python needs the value"),
        (lambda pose: np.add(np.zeros(2), pose, out=np.zeros(2))[0], "Python needs the value"),
        (lambda pose: np.unwrap(pose)[0], "numpy.unwrap cannot be traced"),
    ],
)
def test_an_array_whose_value_python_needs_is_refused(use, words, path):
    model = Program(lambda _, x, meta: x * use(meta["pose"]))
    with pytest.raises(trtconv.Error, match=words):
        export(model, (torch.ones(2), {"pose": np.ones(2)}), path, numpy_inputs=["pose"])


def test_a_key_without_arrays_is_refused(path):
    with pytest.raises(trtconv.Error, match="numpy_inputs names 'scene'"):
        export(Program(lambda _, x, meta: x), (torch.ones(2), {"scene": "a"}), path, numpy_inputs=["scene"])


@pytest.mark.slow
def test_the_causal_decoder_of_cogvideox_chunk_by_chunk(path):
    from diffusers import AutoencoderKLCogVideoX

    sizes = {"block_out_channels": (16, 16, 16, 32), "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 4}
    vae, latents = AutoencoderKLCogVideoX(**sizes).eval(), torch.randn(1, 4, 20, 4, 6)
    export(vae.decoder, latents[:, :, :2], path, state={"conv_cache": 1}, output_names=["video"])
    sequence = load_runnable(path).sequence()
    got = np.concatenate([sequence(sample=chunk)["video"] for chunk in latents.split(2, 2)], 2)
    with torch.no_grad():
        assert_same([got], [vae.decode(latents).sample.numpy()])
    trtconv.build(path, path.with_suffix(".engine"), "fp16")
