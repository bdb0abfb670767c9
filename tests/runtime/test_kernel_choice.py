"""A build lets the GPU choose kernels, and the engine keeps the choice."""

import pytest

import trtconv
from tests.support import graphs, small_engine
from trtconv import native
from trtconv.building import kernel_choice, kernel_timer
from trtconv.converter import load_converted
from trtconv.device import cuda
from trtconv.graph import pipeline
from trtconv.graph.pipeline import Settings

CHAIN = """g (float[n,64,h,w] x, float[n,16,4,h,w] v) => (float[n,8,i,j] y, float[n,16,4,h,w] z) {
    ["offsets"] offset = Conv<pads=[1,1,1,1], strides=[2,2]>(x, moves)
    ["dcn"] y = DeformConv<pads=[1,1,1,1], strides=[2,2]>(x, weight, offset)
    ["depthwise"] z = Conv<group=16, pads=[1,1,1,1,1,1]>(v, each) }"""
PROFILES = {
    "x": ((1, 64, 8, 8), (2, 64, 21, 30), (4, 64, 64, 64)),
    "v": ((1, 16, 4, 8, 8), (2, 16, 4, 21, 30), (4, 16, 4, 64, 64)),
}


def usual_layers(folder, precision):
    weights = graphs.random_arrays(moves=(18, 64, 3, 3), weight=(8, 64, 3, 3), each=(16, 1, 3, 3, 3))
    source, settings = (
        load_converted(graphs.write(folder / "m.onnx", CHAIN, **weights), "auto"),
        Settings(precision, profiles=PROFILES),
    )
    prepared = source.clone()
    pipeline.make_for_engine(prepared, settings)
    return list(kernel_choice.usual_layers(prepared, source, settings))


def test_layers_are_timed_at_the_usual_shapes(tmp_path):
    found = {node.name: (plugin.inputs[0][2], output) for node, plugin, output in usual_layers(tmp_path, "fp16")}
    assert found == {"offsets + dcn": ((2, 64, 21, 30), (2, 8, 11, 15)), "depthwise": ((2, 16, 4, 21, 30),) * 2}


@pytest.mark.parametrize("tactic", ["", "span64", "span64 64", "span64 -1 0 2", "span64 64 99 2", "span64 64 0 2x8"])
def test_a_damaged_tactic_is_refused(tactic, tmp_path):
    _, plugin, _ = usual_layers(tmp_path, "fp32")[0]
    native.Layer(plugin.operator.node_type, plugin.attributes | {"tactic": "span64 64 0 2 8"})
    with pytest.raises(trtconv.Error, match="the attribute 'tactic' is neither"):
        native.Layer(plugin.operator.node_type, plugin.attributes | {"tactic": tactic})


def kernel_of(engine, *sizes):
    inputs, y = small_engine.case(*sizes)
    with native.watching_choices() as choices:
        graphs.assert_same([engine(inputs)["y"]], [y], 2e-3)
    return choices[0].chosen


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["any_span", "of_a_later_library"])
def test_an_engine_keeps_the_choice_for_its_usual_shape(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCONV_CACHE_DIR", str(tmp_path / "cache"))
    for quickest in (lambda *_: native.Tactic(kernel=kernel), None):  # The second build finds it in the cache.
        monkeypatch.setattr(kernel_timer.KernelTimer, "quickest", quickest)
        engine = trtconv.Engine(small_engine.build(tmp_path, "fp16"), cuda_graphs=False)
        usual = kernel_of(engine, 2, 8, 9)
        assert usual != "any_span"
        assert kernel_of(engine, 2, 8, 8) == ("any_span" if kernel == "any_span" else usual)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_every_kind_of_layer_can_be_timed(precision, tmp_path):
    with cuda.Context.current():
        for _, plugin, output in usual_layers(tmp_path, precision):
            text = kernel_choice.tactic_text(kernel_timer.KernelTimer().quickest(plugin), output)
            assert text == "auto" or tuple(map(int, text.split()[3:])) == output
