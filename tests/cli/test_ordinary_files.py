"""Files as other tools and people write them give the result of clean ones, and build."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import graphs
from trtconv.building import backend

# Nothing here has changed from opset 7 on.
NETWORK = """g (float[n,8,6,6] image) => (float[n,8,6,6] scores) {
    ["offsets"] offset = Conv<pads=[1,1,1,1]>(image, v)
    ["dcn"] sum = mmcv.MMCVDeformConv2d<stride=[1,1], padding=[1,1], dilation=[1,1], groups=1, deform_groups=1>
        (image, offset, w)
    ["norm"] normal = BatchNormalization(sum, scale, bias, mean, variance)
    ["add"] joined = Add(normal, image)
    ["tanh"] scores = Tanh(joined)
}"""


@pytest.fixture
def clean(trtconv):
    """Writes clean.onnx, and gives its result on in.npz."""
    arrays = graphs.random_arrays(v=(18, 8, 3, 3), w=(8, 8, 3, 3), scale=(8,), bias=(8,), mean=(8,), variance=(8,))
    arrays = {name: abs(array) if name == "variance" else array / 8 for name, array in arrays.items()}
    graphs.write("clean.onnx", NETWORK, 17, **arrays)
    return graphs.ours("clean.onnx", dict(np.load("in.npz")))


def at_opset(version):
    def change(model):
        model.opset_import[0].version = version
        model.ir_version = helper.find_min_ir_version_for(model.opset_import[:1])
        if model.ir_version < 4:
            initializers_as_inputs(model)

    change.__name__ = f"opset_{version}"
    return change


def initializers_as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


def rename(model, new_name):
    for holder in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        holder.name = new_name(holder.name)
    for node in model.graph.node:
        for ports in (node.input, node.output):
            ports[:] = map(new_name, ports)


def torchscript_names(model):
    names = {"image": "input.1", "v": "onnx::Conv_0", "w": "1", "sum": "/dcn/Conv_output_0", "scores": "495"}
    rename(model, lambda name: names.get(name, name))


def tensorflow_names(model):
    rename(model, lambda name: f"model/{name};größe 模型:0")


def unnamed_nodes(model):
    model.graph.name = ""
    for node in model.graph.node:
        node.name = ""


def nodes_of_one_name(model):
    for node in model.graph.node:
        node.name = "image"


def unsorted_nodes(model):
    model.graph.node.reverse()


def constant_nodes(model):
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    model.graph.ClearField("initializer")


def weights_as_lists(model):
    for tensor in model.graph.initializer:
        tensor.float_data.extend(numpy_helper.to_array(tensor).ravel())
        tensor.ClearField("raw_data")


def batch_of_minus_one(model):
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = -1


def unnamed_batch(model):
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].Clear()


def question_marks(model):
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "?"


def output_without_a_shape(model):
    model.graph.output[0].type.tensor_type.ClearField("shape")


def shapes_from_before_the_batch_was_made_dynamic(model):
    for name, channels in (("offset", 18), ("sum", 8), ("normal", 8), ("joined", 8)):
        model.graph.value_info.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, 6, 6]))


def standard_domain_by_name(model):
    model.opset_import[0].domain = "ai.onnx"
    for node in model.graph.node:
        node.domain = node.domain or "ai.onnx"


def undeclared_domain(model):
    del model.opset_import[1:]


def unused_imports(model):
    model.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 3), helper.make_opsetid("com.microsoft", 1)])


def weights_in_one_file(model):
    onnx.external_data_helper.convert_model_to_external_data(model, location="größe 1.0.data", size_threshold=0)


def weights_in_a_file_each(model):
    onnx.external_data_helper.convert_model_to_external_data(model, all_tensors_to_one_file=False, size_threshold=0)


def constants_in_a_file(model):
    constant_nodes(model)
    onnx.external_data_helper.convert_model_to_external_data(model, size_threshold=0, convert_attribute=True)


CHANGES = [
    *map(at_opset, (7, 8, 9, 10, 11, 13, 21, 23)),
    initializers_as_inputs,
    torchscript_names,
    tensorflow_names,
    unnamed_nodes,
    nodes_of_one_name,
    unsorted_nodes,
    constant_nodes,
    weights_as_lists,
    batch_of_minus_one,
    unnamed_batch,
    question_marks,
    output_without_a_shape,
    shapes_from_before_the_batch_was_made_dynamic,
    standard_domain_by_name,
    undeclared_domain,
    unused_imports,
    weights_in_one_file,
    weights_in_a_file_each,
    constants_in_a_file,
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_an_onnx_file(trtconv, clean, change):
    model, source = onnx.load("clean.onnx"), Path("my models v1.2", "é.best.onnx")
    change(model)
    source.parent.mkdir()
    onnx.save(model, source)
    np.save("in.npy", np.load("in.npz")["image"])
    trtconv("convert", source, "-o", "ours.onnx")
    trtconv("convert", source, "-o", "for8.onnx", "--tensorrt8")
    trtconv("convert", source, "-o", "standard.onnx", "--standard")
    for path in (source, "ours.onnx", "for8.onnx", "standard.onnx"):
        trtconv("run", path, "--inputs", "in.npy", "-o", "out.npz")
        assert list(np.load("out.npz")) == [model.graph.output[0].name]
        graphs.assert_same(list(np.load("out.npz").values()), clean)
    assert graphs.op_types("ours.onnx") == graphs.op_types("clean.onnx") == ["Conv", "TrtconvDeformConv", "Tanh"]
    trtconv("compare", source, "--inputs", "in.npy", "--simulate")
    if backend.installed_modules():
        trtconv("build", source, "-o", "m.engine", "--precision", "fp16", "--minShapes=1x8x6x6", "--maxShapes=4x8x6x6")
        assert b"TrtconvDeformConv" in Path("m.engine").read_bytes()


@pytest.mark.parametrize("edited", [["batch", 2, 4], [3, 2, 4]])
def test_shapes_from_before_the_input_was_edited_are_not_folded_in(trtconv, edited):
    text = """g (float[1,2,4] x) => (float[1,8] y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
        positive = Relu(x)
        shape = Shape(positive)
        batch = Gather(shape, zero)
        flat = Concat<axis=0>(batch, rest)
        y = Reshape(positive, flat)
    }"""
    model = onnx.shape_inference.infer_shapes(onnx.load(graphs.write("m.onnx", text)))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, edited))
    onnx.save(model, "m.onnx")
    x = graphs.random_arrays(x=(3, 2, 4))["x"]
    graphs.assert_same(graphs.ours("m.onnx", {"x": x}), [np.maximum(x, 0).reshape(3, 8)], 0)


@pytest.mark.parametrize(
    "name", ["a b.c d", "Модель, 模型 (1)", "-dash", "100%s {0} [red]'\"", os.fsdecode(b"caf\xe9")]
)
def test_a_path(trtconv, clean, name):
    folder = Path(name).absolute()
    folder.mkdir()
    model, inputs = Path("clean.onnx").rename(folder / f"{name}.onnx"), Path("in.npz").rename(folder / f"{name}.npz")
    trtconv("convert", model, "-o", model)
    trtconv("run", model, "--inputs", inputs, "-o", folder / name)
    graphs.assert_same([np.load(folder / name)["scores"]], clean)
    trtconv("inspect", model, "--json", folder / f"{name}.json")
    trtconv("compare", model, "--inputs", inputs, "--simulate", "--json", folder / name, "--html", folder / "a.html")
    if backend.installed_modules():
        trtconv("build", model, "-o", folder / name, "--shapes", "2x8x6x6")
        assert b"TrtconvDeformConv" in (folder / name).read_bytes()


@pytest.mark.parametrize(
    "save",
    [np.save, np.savez, lambda file, array: np.savez_compressed(file, image=array)],
    ids=["npy", "unnamed npz", "compressed npz"],
)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8"])
def test_an_array(trtconv, clean, save, order, dtype):
    with Path("odd").open("wb") as file:
        save(file, np.load("in.npz")["image"].astype(dtype, order=order))
    trtconv("run", "clean.onnx", "--inputs", "odd", "-o", "out.npy")
    graphs.assert_same([np.load("out.npy")], clean, 0)


def test_a_table_of_labels_is_kept(trtconv):
    text = (
        'g (int64[1] index) => (string[1] label) <string[2] labels = {"cat", "dog"}> { label = Gather(labels, index) }'
    )
    graphs.write("labels.onnx", text)
    trtconv("convert", "labels.onnx", "-o", "out.onnx")
    assert list(graphs.onnx_runtime("out.onnx", {"index": np.array([1])})[0]) == ["dog"]
