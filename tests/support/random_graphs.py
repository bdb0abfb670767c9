"""Random ONNX graphs in old and new opsets, on inputs and on constants, whose files may lie about their shapes."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
OPSETS = (9, 10, 11, 12, 13, 15, 17, 18, 19, 20, 21, 22)
CHANNELS = 4


class Map(NamedTuple):
    """A float tensor [N, 4, ...]. Those with one `grid` have one shape."""

    name: str
    grid: str


class RandomGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset, self.axes = self.pick(OPSETS), self.pick([2, 2, 3])
        self.nodes, self.weights, self.count, self.smooth = [], [], 0, True
        self.shape = (self.pick([1, 2]), CHANNELS, *self.random.integers(4, 8, self.axes).tolist())
        self.maps = [Map("x", "x"), Map(self.constant(self.floats(2, CHANNELS, *[5] * self.axes)), "constant")]
        for _ in range(self.random.integers(3, 10)):
            source = self.maps[-1] if self.chance(0.6) else self.pick(self.maps)
            since, step = self.pick(STEPS)
            if self.opset >= since and (result := step(self, source)):
                self.maps.append(result if isinstance(result, Map) else Map(result, source.grid))
        self.maps.append(Map(self("Neg", self.maps[-1].name), ""))
        self.outputs = [each.name for each in self.maps[2:-1] if self.chance(0.2)] + [self.maps[-1].name]

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def chance(self, share=0.5):
        return self.random.random() < share

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def channel(self):
        return self.floats(CHANNELS, *[1] * self.axes)

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, array):
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(onnx.numpy_helper.from_array(array, name := self.name()))
        return name

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def listed(self, op_type, since, x, lists, **attributes):
        """For a node whose lists moved from attributes to inputs in opset `since`."""
        if self.opset < since:
            return self(op_type, x, **lists, **attributes)
        return self(op_type, x, *(np.array(items, np.int64) for items in lists.values()), **attributes)

    def reduce(self, op_type, x, axes, **attributes):
        return self.listed(op_type, 13 if op_type == "ReduceSum" else 18, x, {"axes": axes}, **attributes)

    def slice(self, x, start, end, axis):
        return self.listed("Slice", 10, x, {"starts": [start], "ends": [end], "axes": [axis]})

    def like(self, x):
        return self.pick([each for each in self.maps if each.grid == x.grid]).name

    def model(self, shape, outputs=None):
        results = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs or self.outputs]
        graph = helper.make_graph(
            self.nodes, "g", [helper.make_tensor_value_info("x", FLOAT, shape)], results, self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def file(self):
        """The model as a user might bring it, and shapes of input that it takes."""
        kind = self.pick(["static", "resized", "batch", "all", "one name"])
        other = (self.shape[0] + 1, CHANNELS, *(size + 1 + axis for axis, size in enumerate(self.shape[2:])))
        declared, shapes = {
            "static": (self.shape, [self.shape]),
            "resized": (other, [other]),
            "batch": (("n", *self.shape[1:]), [(3, *self.shape[1:]), (1, *self.shape[1:])]),
            "all": (("n", CHANNELS, *"dhw"[-self.axes :]), [other, self.shape]),
            "one name": (("size", CHANNELS, *["size"] * self.axes), [other]),
        }[kind]
        edited = self.chance(0.6)
        model = onnx.shape_inference.infer_shapes(self.model(self.shape if edited else declared), data_prop=True)
        model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", FLOAT, declared))
        if self.chance(0.3):
            model.graph.ClearField("value_info")
        if kind != "static" and self.chance():
            for port in model.graph.output:
                port.CopyFrom(helper.make_tensor_value_info(port.name, FLOAT, declared))
        return model, shapes


def unary(g, x):
    op_type = g.pick(
        ["Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Sin", "Cos", "Erf", "Softplus", "LeakyRelu", "Identity"]
    )
    return g(g.pick([op_type, "Relu", "Dropout", "Gelu" if g.opset >= 20 else "Elu"]), x.name)


def binary(g, x):
    operands = [x.name, g.pick([g.like(x), g.like(x), g.channel(), g.floats()])]
    return g(g.pick(["Add", "Add", "Sub", "Mul", "Max", "Min", "Sum"]), *operands[:: g.pick([1, -1])])


def positive(g, x):
    above = g("Add", g("Abs", x.name), 0.5)
    return g.pick(
        [
            lambda: g(g.pick(["Sqrt", "Log", "Reciprocal"]), above),
            lambda: g("Div", g.like(x), above),
            lambda: g("Pow", above, -0.5),
        ]
    )()


def clip(g, x):
    return g("Clip", x.name, min=-0.5, max=0.7) if g.opset < 11 else g("Clip", x.name, g.pick(["", -0.5]), 0.7)


def rounding(g, x):
    """Of a constant or the input itself, since a last bit would move a computed value across a step."""
    g.smooth, x = False, g.pick(g.maps[:2])
    scaled, kind = (
        g("Mul", x.name, 4.0),
        g.pick(["Floor", "Ceil", "Sign", "Div", "Round", "Mod"][: 4 if g.opset < 11 else 6]),
    )
    if kind in ("Div", "Mod"):
        return Map(g("Cast", g(kind, g("Cast", scaled, to=INT64), g.pick([3, -2])), to=FLOAT), x.grid)
    return Map(g(kind, scaled), x.grid)


def softmax(g, x):
    return g(g.pick(["Softmax", "LogSoftmax"]), x.name, **g.pick([{}, {"axis": 1}, {"axis": 2}]))


def norm(g, x):
    scale, bias = g.floats(CHANNELS), g.floats(CHANNELS)
    if g.chance():
        return g("BatchNormalization", x.name, scale, bias, g.floats(CHANNELS), abs(g.floats(CHANNELS)) + 0.5)
    if g.chance():
        return g("InstanceNormalization", x.name, scale, bias, epsilon=0.1)
    if g.opset >= 21 and g.chance():
        return g("GroupNormalization", x.name, scale, bias, num_groups=2, epsilon=0.1)
    grouped = g("InstanceNormalization", g("Reshape", x.name, [0, 2, -1]), scale[:2], bias[:2], epsilon=0.1)
    return g("Reshape", grouped, g("Shape", x.name))


def convolve(g, x, keeps=None):
    group, taps = g.pick([1, 2, CHANNELS]), g.pick([1, 3])
    inputs = [x.name, g.floats(CHANNELS, CHANNELS // group, *[taps] * g.axes) / taps**g.axes]
    inputs += g.pick([[], [g.floats(CHANNELS)], [np.zeros(CHANNELS)]])
    window = g.pick([{"pads": [taps // 2] * 2 * g.axes}, {"auto_pad": g.pick(["SAME_UPPER", "SAME_LOWER"])}])
    if keeps or g.chance(0.6):
        return g("Conv", *inputs, group=group, **window)
    strides = [g.pick([1, 2]) for _ in range(g.axes)]
    if g.chance(0.3):
        return Map(name := g("ConvTranspose", *inputs, group=group, strides=strides), name)
    return Map(name := g("Conv", *inputs, group=group, strides=strides, **window), name)


def masked(g, x):
    g.smooth, x = False, g.maps[0]
    mask = g("Greater", g.slice("x", 0, 1, 1), 0.2)
    y = convolve(g, Map(g.like(x), x.grid), keeps=True)
    for _ in range(g.pick([0, 1, 2])):
        y = g.pick([lambda y: g("Relu", y), lambda y: g(g.pick(["Mul", "Add"]), y, g.channel())])(y)
    if g.chance():
        return Map(g("Where", mask, y, g.pick([0.0, -5.0, 0.5])), x.grid)
    mask = g("Cast", mask, to=FLOAT)
    return Map(g("Mul", y, g.pick([lambda: mask, lambda: g("Sub", 1.0, mask), lambda: g("Add", mask, mask)])()), x.grid)


def deform(g, x):
    if g.axes == 3:
        return None
    both = g("Conv", x.name, g.floats(27, CHANNELS, 1, 1) / 4)
    mask = g("Sigmoid", g.slice(both, 18, 27, 1))
    mask = g("Mul", mask, 2.0) if g.chance() else mask
    weight = g.floats(CHANNELS, CHANNELS, 3, 3) / 6
    return g("DeformConv", x.name, weight, g.slice(both, 0, 18, 1), g.floats(CHANNELS), mask, pads=[1] * 4)


def pool(g, x):
    window = {"kernel_shape": [g.pick([2, 3])] * g.axes, "strides": [g.pick([1, 2])] * g.axes, "pads": [1] * 2 * g.axes}
    window |= {"ceil_mode": g.pick([0, 1])} if g.opset >= 10 else {}
    op_type, more = g.pick([("MaxPool", {}), ("AveragePool", {"count_include_pad": g.pick([0, 1])})])
    return Map(name := g(op_type, x.name, **window, **more), name)


def pad(g, x):
    amounts = [n for _ in range(2) for n in (0, 0, *g.random.integers(0, 2, g.axes).tolist())]
    mode = g.pick(["constant", "constant", "edge"])
    return Map(name := g.listed("Pad", 11, x.name, {"pads": amounts}, mode=mode), name)


def resize(g, x):
    if g.chance():
        return Map(name := g("Resize", x.name, np.zeros(0), [1.0, 1.0, *[g.pick([1.0, 1.5])] * g.axes]), name)
    other = g.pick([each for each in g.maps if each.grid])
    sizes = g("Concat", g.slice(g("Shape", x.name), 0, 2, 0), g.slice(g("Shape", other.name), 2, 9, 0), axis=0)
    return Map(name := g("Resize", x.name, np.zeros(0), np.zeros(0), sizes, mode="nearest"), name)


def transpose(g, x):
    turned = g("Transpose", x.name, perm=[0, 1, *range(g.axes + 1, 1, -1)])
    return g("Reshape", turned, g("Shape", x.name)) if g.chance() else Map(turned, turned)


def reshape(g, x):
    shape = g("Shape", x.name)
    batch = g.listed("Unsqueeze", 13, g("Gather", shape, 0), {"axes": [0]})
    target = g.pick([lambda: [0, -1, 2], lambda: g("Concat", batch, [-1], axis=0), lambda: [-1, CHANNELS]])()
    flat = g("Reshape", x.name, target) if g.chance(0.7) else g("Flatten", x.name, axis=g.pick([0, 1, 2]))
    flat = g("Add", flat, g("Sin", g("Cast", g("Gather", g("Shape", flat), 1), to=FLOAT)))
    return g("Reshape", flat, g.pick([lambda: shape, lambda: g("Concat", [-1], g.slice(shape, 1, 9, 0), axis=0)])())


def size_arithmetic(g, x):
    size = g("Gather", g("Shape", x.name), [g.pick(range(g.axes + 2))], axis=0)
    size = g(g.pick(["Abs", "Neg", "Identity"]), g(g.pick(["Add", "Sub", "Mul", "Div"]), size, [g.pick([-9, 2, 3])]))
    return g("Add", x.name, g("Div", g("Cast", size, to=FLOAT), 8.0))


def ramp(g, x):
    steps = g("Cast", g("Range", 0, g("Gather", g("Shape", x.name), -1), 1), to=FLOAT)
    return g("Add", x.name, g("Cos", g("CumSum", steps, 0, reverse=g.pick([0, 1]))))


def expand(g, x):
    if g.chance():
        value = onnx.numpy_helper.from_array(g.floats(1))
        return g("Mul", x.name, g("ConstantOfShape", g("Shape", x.name), value=value))
    op_type = g.pick(["ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2", "ReduceSum"])
    return g("Expand", g.reduce(op_type, x.name, [g.pick(range(g.axes + 2))]), g("Shape", x.name))


def shuffle(g, x):
    if g.chance():
        parts = g.listed("Split", 13, x.name, {"split": [1, 3]}, outputs=2, axis=1)
    else:
        parts = g("Split", x.name, outputs=2, axis=1, **({"num_outputs": 2} if g.opset >= 18 else {}))
    return g("Concat", parts[1], g.slice(x.name, 0, 0, 1), parts[0], axis=1)


def select(g, x):
    if g.chance():
        return g("Gather", x.name, g.random.integers(-CHANNELS * (g.opset >= 11), CHANNELS, CHANNELS), axis=1)
    if g.opset >= 10 and g.chance():
        return g("Slice", x.name, [-1], [-(2**62)], [g.pick([1, -1])], [-1])
    wide = g.listed("Unsqueeze", 13, x.name, {"axes": g.pick([[0, 3], [3, 0]])})
    return g.listed("Squeeze", 13, wide, {"axes": [0, 3]})


def sequence(g, x):
    split = g.pick([[], [2], [3], [[1, 3]]])
    keeps = 1 if split else g.pick([0, 1])
    items = g("SplitToSequence", x.name, *split, axis=1, keepdims=keeps)
    if g.chance():
        items = g("SequenceConstruct", *(g("SequenceAt", items, i) for i in range(-1, 1 if split else CHANNELS - 1)))
    return g("ConcatFromSequence", items, axis=1, new_axis=1 - keeps)


def first_piece(g, x):
    return Map(name := g("SequenceAt", g("SplitToSequence", x.name, 3, axis=-1), 0), name)


def body(g, x, inputs=()):
    outer, g.nodes = g.nodes, []
    outputs = [helper.make_tensor_value_info(g("Identity", inputs[1].name), BOOL, [])] if inputs else []
    result = g.pick([unary, binary, lambda g, x: convolve(g, x, keeps=True), size_arithmetic])(g, x)
    graph = helper.make_graph(g.nodes, g.name(), inputs, [*outputs, helper.make_tensor_value_info(result, FLOAT, None)])
    g.nodes = outer
    return graph


def branch(g, x):
    large = g("Greater", g("Cast", g("Gather", g("Shape", x.name), g.pick([0, 1, 2])), to=FLOAT), g.pick([1.5, 5.5]))
    return g("If", large, then_branch=body(g, x), else_branch=body(g, x))


def loop(g, x):
    ports = [helper.make_tensor_value_info(g.name(), *port) for port in ((INT64, []), (BOOL, []), (FLOAT, None))]
    return g("Loop", 2, np.array(True), x.name, body=body(g, Map(ports[2].name, x.grid), ports))


# With the first opset of each.
STEPS = [
    *(
        (9, step)
        for step in (unary, unary, binary, binary, positive, clip, rounding, softmax, norm, norm, masked, pool)
    ),
    *((9, step) for step in (convolve, convolve, convolve, pad, transpose, reshape, size_arithmetic, expand, shuffle)),
    *((9, step) for step in (select, branch)),
    *((11, step) for step in (resize, ramp, sequence, first_piece, loop)),
    *((19, deform),) * 3,
]
