import collections

import numpy as np
import onnx
import pytest
import torch

import trtconv
from samples import engines
from samples.centerpoint import detector
from samples.centerpoint import model as centerpoint
from samples.demo import TOLERANCES, Sample, relative_error, worst_error
from samples.flexconv import model as flexconv
from tests.support.outside import cloud
from tests.support.replay import replay
from trtconv.runtime.loading import load_runnable
from trtconv_torch import SparseTensor, nn, ops

ROWS = 8000


@pytest.fixture(scope="module")
def lidar(tmp_path_factory):
    sample = centerpoint.sample(ROWS, reach=9.6)
    return sample, sample.export(tmp_path_factory.mktemp("centerpoint"))


def scenes(*counts):
    return [
        centerpoint.cloud(ROWS, seed) | {"count": torch.tensor([count], dtype=torch.int32)}
        for seed, count in enumerate(counts)
    ]


@torch.no_grad()
def test_centerpoint_shares_maps_folds_matches_pytorch_and_builds(lidar):
    sample, path = lidar
    onnx.checker.check_model(path, full_check=True)
    types = collections.Counter(node.op_type for node in onnx.load(path).graph.node)
    assert (types["TrtconvSparseConv"], types["TrtconvSparseMap"], types["BatchNormalization"], types["Add"]) == (
        21,
        8,
        1,
        0,
    )
    (inputs,) = scenes(3000)
    found = load_runnable(path)(inputs)
    assert sample.error(found, inputs) < TOLERANCES["fp32"]
    assert b"TrtconvSparseConv" in sample.build(path, "fp16").read_bytes()
    broken = centerpoint.sample(ROWS, reach=9.6).model
    broken.backbone[0][0].weight.copy_(broken.backbone[0][0].weight.flip(2))
    assert worst_error(found, broken(**inputs)) > 10 * TOLERANCES["fp16"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_centerpoint_in_one_graph_on_clouds_of_several_sizes(lidar, precision):
    sample, path = lidar
    batches = scenes(ROWS, 3000, 1, 0, ROWS)
    errors = [
        sample.error(found, inputs)
        for inputs, found in zip(batches, replay(sample.build(path, precision), batches), strict=True)
    ]
    print("centerpoint", precision, errors)
    assert max(errors) < TOLERANCES[precision]


@pytest.mark.gpu
def test_centerpoint_gives_final_boxes_from_one_graph(tmp_path):
    sample, batches = detector.sample(ROWS, reach=9.6), scenes(ROWS, 300, 0, ROWS)
    results = replay(sample.build(sample.export(tmp_path), "fp16"), batches)
    assert max(map(sample.error, results, batches)) < TOLERANCES["fp16"]
    assert [bool(len(found["detections"])) for found in results] == [True, True, False, True]


@pytest.mark.slow
def test_flexconv_trains_exports_and_builds(tmp_path):
    sample = flexconv.sample(steps=60)
    path = sample.export(tmp_path)
    found = load_runnable(path)(sample.inputs)
    assert sample.accuracy(found) > 0.6
    assert sample.error(found) < TOLERANCES["fp32"]
    assert b"TrtconvFlexConv" in sample.build(path, "fp16").read_bytes()


@pytest.mark.gpu
def test_flexconv_engines_keep_the_accuracy(tmp_path):
    sample = flexconv.sample()
    path, own = sample.export(tmp_path), sample.accuracy({"output": sample.model(**sample.inputs)})
    for precision, tolerance in TOLERANCES.items():
        engine, other = sample.build(path, precision), {"points": flexconv.shapes(3, 201)[0]}
        found = engines.run(engine, sample.inputs)
        print("flexconv", precision, sample.error(found), own, sample.accuracy(found))
        assert max(sample.error(found), sample.error(engines.run(engine, other), other)) < tolerance
        assert abs(sample.accuracy(found) - own) < 0.005


class Rows(torch.nn.Module):
    """It returns a sparse tensor, and uses the operators that no sample does."""

    def __init__(self):
        super().__init__()
        self.net = nn.SparseSequential(
            nn.SparseConv3d(8, 16, 3, 2, 1, indice_key="k"),
            nn.SparseInverseConv3d(16, 8, 3, "k"),
            nn.SparseMaxPool(3, 2, 1),
        )

    def forward(self, features, indices):
        pooled = ops.direct_max_pool(indices[:, 1], indices[:, 2], features, features.shape[0])
        volume = features[:16].reshape(1, 2, 4, 4, 4)
        folded = ops.col2vol(ops.vol2col(volume, 2), 4, 2)
        return {"rows": self.net(SparseTensor(features, indices, (20, 20, 20))), "pooled": pooled[0], "folded": folded}


@pytest.mark.parametrize("where", ["cpu", pytest.param("engine", marks=pytest.mark.gpu)])
def test_rows_are_trimmed_and_an_overflow_names_the_layer_and_the_option(where, tmp_path):
    make = lambda size, shape: dict(zip(("features", "indices"), cloud([size], shape, 8, torch.float32), strict=True))
    sample = Sample(
        "rows",
        Rows(),
        make(300, (9, 9, 9)),
        {"features": ((16, 8), (300, 8), (900, 8)), "indices": ((16, 4), (300, 4), (900, 4))},
    )
    path = sample.export(tmp_path)

    def run(inputs, *options):
        if where == "engine":
            return engines.run(engines.build(path, "fp32", sample.profiles, *options), inputs)
        trtconv.convert(path, tmp_path / "other.onnx", capacity=options[1] if options else None)
        return load_runnable(tmp_path / "other.onnx")(inputs)

    scattered = make(40, (20, 20, 20))
    with pytest.raises((trtconv.Error, RuntimeError), match=r"layer 'net.0/SparseSites' needs \d+ rows.*--capacity"):
        run(scattered, "--capacity", 80)
    for inputs, options in ((scattered, ()), (make(700, (10, 10, 10)), ("--capacity", 400))):
        found, want = run(inputs, *options), sample.model(**inputs)
        assert np.array_equal(found["rows_indices"], want["rows"].indices)
        assert relative_error(found["rows_features"], want["rows"].features) < 1e-5
        assert worst_error(found, {name: want[name] for name in ("pooled", "folded")}) < 1e-5
