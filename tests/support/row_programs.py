"""Random ONNX graphs that select rows and go on to work on them, and their counted form with poisoned padding."""

import random
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtconv.converter import load_converted
from trtconv.graph import canonicalize, edit, pipeline
from trtconv.graph.kinds import ELEMENTWISE, MOVES
from trtconv.graph.lowering import quirks
from trtconv.graph.nodes import COUNTED, MARKER_DOMAIN
from trtconv.graph.rows.following import Follower
from trtconv.graph.rows.padding import RowEmitter

FLOAT, INT32, INT64, BOOL = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "INT32", "INT64", "BOOL"))
END = 2**63 - 1


def counted(path, target=quirks.RTX, poison=1.0, seed=0, **settings):
    """What an engine is built from, before it gets a precision. `poison` is the share of padded inputs to spoil."""
    follow, rng = Follower._follow, random.Random(seed)

    def spoiling(follower, node):
        for index, value in enumerate(node.inputs):
            if follower.is_padded(value) and value not in follower.sizes.listed and rng.random() < poison:
                floats = value.dtype.is_floating_point()
                fills = [np.nan, np.inf, -np.inf, 1e4] if floats else [0, 1] if value.dtype == BOOL else [0, -7, 99999]
                node.replace_input_with(index, RowEmitter(node, follower.shared).cleared(value, rng.choice(fills)))
        follow(follower, node)

    with mock.patch.object(Follower, "_follow", spoiling):
        model = load_converted(path, capacity=settings.pop("capacity", None))
        counting = pipeline.capacity_passes(pipeline.Settings(target=target, **settings), False)
        pipeline.run(model, pipeline.with_integer_passes(counting, target))
    return in_32_bits(model) if target == quirks.TRT8 else model


def in_32_bits(model):
    """As TensorRT 8 computes it: what a node makes of INT64 keeps only its lower half."""
    for node in edit.walk(model, *ELEMENTWISE, *MOVES):
        for reader, index in [use for value in node.outputs if value.dtype == INT64 for use in value.uses()]:
            emit = edit.Emitter(reader)
            narrow = emit.cast(reader.inputs[index], ir.DataType.INT32)
            reader.replace_input_with(index, emit.cast(narrow, ir.DataType.INT64))
    canonicalize.finish(model)
    return model


class Graph:
    """`g("Add", x, 1.0)` adds a node. Floats become FP32 constants, and integers INT64 ones."""

    def __init__(self, opset=18, is_sparse=False):
        self.nodes, self.weights, self.opset, self.is_sparse = [], [], opset, is_sparse

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(
            helper.make_node(op_type, [*map(self._name, inputs)], names, f"n{len(self.nodes)}", **attributes)
        )
        return names if outputs > 1 else names[0]

    def _name(self, item):
        if isinstance(item, str):
            return item
        array = np.asarray(item)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def save(self, path, inputs, outputs):
        """`inputs` has each one's type and shape."""
        ports = [helper.make_tensor_value_info(name, *port) for name, port in inputs.items()]
        results = [onnx.ValueInfoProto(name=self("Identity", name)) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", ports, results, self.weights)
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()], ir_version=9
        )
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path

    # The rest take rows of four floats.

    def rows(self, x):
        return self("Shape", x, end=1)

    def counting(self, size):
        return self("Range", 0, self("Squeeze", size), 1)

    def column(self, x, index=0):
        return self("Gather", x, index, axis=1)

    def listed(self, mask):
        return self("Transpose", self("NonZero", mask))

    def kept(self, x, column=0, least=-1.0):
        return self("GatherND", x, self.listed(self("Greater", self.column(x, column), least)))

    def labels(self, x, classes=3):
        return self("Mod", self("Cast", self("Mul", self.column(x, 1), 2.0), to=INT64), classes)

    def wide(self, vector):
        return self("Cast", self("Unsqueeze", vector, [1]), to=FLOAT)

    def filled(self, size, *rest, value=0.0):
        value = numpy_helper.from_array(np.array([value], np.float32 if isinstance(value, float) else None))
        return self("ConstantOfShape", self("Concat", size, np.int64(rest), axis=0) if rest else size, value=value)

    def finite(self, x):
        """What a reduction of no rows gives."""
        return self("Clip", self("Where", self("IsNaN", x), 0.0, x), -9.0, 9.0)


def _top(g, x, rng):
    k = g("Min", g.rows(x), [rng.choice([1, 3, 50, 5000])]) if rng.random() < 0.7 else g.rows(x)
    values, order = g("TopK", g.column(x, rng.randrange(4)), k, outputs=2, largest=rng.randrange(2))
    return g("Add", g("Gather", x, order), g.wide(values))


def _sort_columns(g, x, rng):
    keys = g("Cast", x, to=INT64) if rng.random() < 0.5 else x
    return g("GatherElements", x, g("TopK", keys, g.rows(x), outputs=2, axis=0, largest=rng.randrange(2))[1], axis=0)


def _slice(g, x, rng):
    def bound():
        half = g("Div", g.rows(x), [2])
        return rng.choice([[0], [1], [3], [-1], [-3], [END], half, g("Neg", half), g("Sub", g.rows(x), [2])])

    return g("Slice", x, bound(), bound(), [0], [rng.choice([1, 1, 2, 3])])


def _unique(g, x, rng):
    keys = rng.choice([g.labels(x, 5), g.column(x), g("Mul", g("Sub", g.labels(x, 5), 2), 2**40 + 1)])
    found, firsts, inverse, sizes = g("Unique", keys, outputs=4)
    spread = g("Expand", g("Unsqueeze", inverse, [1]), g("Shape", x))
    merged = g("ScatterElements", g.filled(g.rows(found), 4), spread, x, reduction=rng.choice(["add", "max", "min"]))
    merged = g("Add", g("Add", merged, g("Gather", x, firsts)), g.wide(g("CumSum", sizes, 0)))
    return merged if rng.random() < 0.5 else g("Sub", x, g("Gather", merged, inverse))


def _bincount(g, x, rng):
    labels = g.labels(x)
    size = g("Add", g("ReduceMax", g("Concat", labels, [0], axis=0)), [1]) if rng.random() < 0.5 else [3]
    counts = g("ScatterElements", g("Expand", 0, size), labels, g("Expand", 1, g.rows(x)), reduction="add")
    return g("Add", x, g.wide(g("Gather", counts, labels)))


def _repeat(g, x, _):
    """Each row 0 to 2 times."""
    ends = g("CumSum", g.labels(x), 0)
    total = g("ReduceSum", g.labels(x))
    marks = g("ScatterElements", g("Expand", 0, g("Add", total, [1])), ends, g("Expand", 1, g.rows(x)), reduction="add")
    return g("Gather", x, g("Slice", g("CumSum", marks, 0), [0], [-1]))


def _assign(g, x, _):
    """PyTorch's `x[mask] = x[mask] * 2`."""
    mask = g("Greater", g.column(x, 2), 0.0)
    cells = g.listed(g("Expand", g("Unsqueeze", mask, [1]), g("Shape", x)))
    shape = g("Concat", g("ReduceSum", g("Cast", mask, to=INT64)), [4], axis=0)
    return g("ScatterND", x, cells, g("Reshape", g("Expand", g("Mul", g.kept(x, 2, 0.0), 2.0), shape), [-1]))


def _mark(g, x, _):
    rows = g.listed(g("Less", g.column(x, 3), 0.0))
    marks = g("ScatterND", g.filled(g.rows(x), value=False), rows, g.filled(g.rows(rows), value=True))
    return g("Add", x, g.wide(marks))


def _patches(g, x, _):
    """As a point transformer attends: filled up to whole patches, and cut again."""
    whole = g("Mul", g("Div", g("Add", g.rows(x), [2]), [3]), [3])
    padded = g("Pad", x, g("Concat", [0, 0], g("Sub", whole, g.rows(x)), [0], axis=0))
    patches = g("Reshape", padded, g("Concat", g("Div", whole, [3]), [3, 4], axis=0), allowzero=1)
    mixed = g("Add", patches, g("CumSum", patches, 1))
    return g("Slice", g("Reshape", mixed, g("Concat", whole, [4], axis=0), allowzero=1), [0], g.rows(x))


def _code(g, x):
    """Of 58 bits, which differ in both halves."""
    low, high = (g("BitwiseAnd", g("Cast", g("Mul", g.column(x, axis), 2.0), to=INT64), 7) for axis in (0, 2))
    return g("BitwiseXor", g("Mul", high, 2**55 + 2**31), g("Mul", low, 2**29 + 1))


def _serialise(g, x, rng):
    codes = g("Concat", *(g("Unsqueeze", code, [0]) for code in (_code(g, x), g("Neg", _code(g, x)))), axis=0)
    orders = g("TopK", codes, g.rows(x), outputs=2, largest=rng.randrange(2))[1]
    return g("Sub", g("Gather", x, g("Gather", orders, 0)), g("Gather", x, g("Gather", orders, 1)))


def _pool_by_code(g, x, rng):
    coarse, heads, cluster, _ = g("Unique", g("Div", _code(g, x), 2 ** rng.choice([30, 56])), outputs=4)
    pooled = g("Add", g("Gather", x, heads), g.wide(g("Mod", coarse, 5)))
    return pooled if rng.random() < 0.5 else g("Sub", x, g("Gather", pooled, cluster))


def _attend(g, x, _):
    """With equal scores, each row gets the mean of its patch of two."""
    order, places = g("TopK", _code(g, x), g.rows(x), outputs=2, largest=0)[1], g.counting(g.rows(x))
    if g.is_sparse:
        qkv, frames = g("Pad", g("Reshape", x, [-1, 4]), [0, 8, 0, 0]), g("Cast", g("Mul", order, 0), to=INT32)
        return g("TrtconvPatchAttention", qkv, g("Cast", order, to=INT32), frames, patch_size=2, domain="trtconv")
    last = g("Min", g("Add", g("Mul", g("Div", places, 2), 2), 1), g("Sub", g.rows(x), 1))
    pair = [g("Gather", x, g("Gather", order, at)) for at in (last, g("Max", g("Sub", last, 1), 0))]
    return g("ScatterND", x, g("Unsqueeze", order, [1]), g("Mul", g("Add", *pair), 0.5))


def _reduce(g, x, rng):
    kind = rng.choice(["Sum", "Max", "Min", "L1", "SumSquare"])
    return g("Add", x, g.finite(g(f"Reduce{kind}", x, rng.choice([[0], [0, 1]]))))


def _split(g, x, _):
    first = g("ReduceSum", g("Cast", g("Greater", g.column(x), 0.0), to=INT64))
    a, b = g("Split", x, g("Concat", first, g("Sub", g.rows(x), first), axis=0), outputs=2)
    return g("Concat", b, g("Neg", a), axis=0)


def _with_a_row(g, x):
    return g("Concat", x, np.ones((1, 4)), axis=0)


# Whole numbers and halves stay exact through these, so no threshold or order depends on rounding.
STEPS = {
    "filter": lambda g, x, rng: g.kept(x, rng.randrange(4), rng.choice([-2.0, -1.0, 0.5])),
    "compress": lambda g, x, _: g("Compress", x, g("Less", g.column(x, 2), 1.0), axis=0),
    "cells": lambda g, x, _: g("Tile", g.wide(g("GatherND", x, g.listed(g("Greater", x, 1.0)))), [1, 4]),
    "columns": lambda g, x, _: g(
        "Expand", g.wide(g("ReduceSum", g("NonZero", g("Greater", g("Transpose", x), 1.0)), [0], keepdims=0)), [1, 4]
    ),
    "top": _top,
    "sort columns": _sort_columns,
    "slice": _slice,
    "reverse": lambda g, x, rng: g(
        "Slice", _with_a_row(g, x), [-1], [rng.choice([-END, 0, 2])], [0], [-rng.randint(1, 2)]
    ),
    "join": lambda g, x, rng: g(
        "Concat", *rng.sample([x, g.kept(x, 1, 0.0), g.kept("x", 2), np.ones((2, 4))], 3), axis=0
    ),
    "fill up": lambda g, x, _: g("Slice", g("Concat", x, np.zeros((6, 4)), axis=0), [0], [6]),
    "pad": lambda g, x, rng: g("Pad", x, [rng.randrange(3), 0, rng.randrange(3), 0], 2.0),
    "tile": lambda g, x, _: g("Tile", x, [2, 1]),
    "twice": lambda g, x, _: g("Reshape", g("Expand", g("Unsqueeze", x, [1]), [1, 2, 1]), [-1, 4]),
    "stack": lambda g, x, _: g(
        "Reshape", g("Concat", *(g("Unsqueeze", y, [0]) for y in (x, g("Neg", x))), axis=0), [-1, 4]
    ),
    "flatten": lambda g, x, _: g("Reshape", g("Flatten", g("Transpose", x), axis=0), [-1, 4]),
    "unflatten": lambda g, x, _: g("Transpose", g("Reshape", x, [4, -1])),
    "number": lambda g, x, _: g("Add", g("Add", x, g.wide(g.counting(g.rows(x)))), g("Cast", g("Size", x), to=FLOAT)),
    "same rows": lambda g, x, _: g("Sub", g.kept(x), g.kept(g("Mul", x, 2.0), 0, -2.0)),
    "beside": lambda g, x, _: g(
        "Slice", g("Concat", g.kept(x), g.kept(g("Mul", x, 2.0), 0, -2.0), axis=1), [2], [6], [1]
    ),
    "running sum": lambda g, x, rng: g("CumSum", x, 0, reverse=rng.randrange(2), exclusive=rng.randrange(2)),
    "reduce": _reduce,
    "leader": lambda g, x, _: g("Sub", x, g("Gather", y := _with_a_row(g, x), g("ArgMax", g.column(y)))),
    "last": lambda g, x, _: g("Add", x, g("Gather", _with_a_row(g, g.kept(x, 1)), -1)),
    "gram": lambda g, x, _: g("MatMul", x, g("Sign", g("Gemm", g("Sign", x), g("Sign", x), transA=1))),
    "linear": lambda g, x, _: g("Transpose", g("MatMul", np.tri(4), g("Transpose", x))),
    "table": lambda g, x, _: g("Add", x, g("Gather", np.arange(12.0).reshape(3, 4), g.labels(x))),
    "own class": lambda g, x, _: g("Add", x, g("GatherElements", x, g("Unsqueeze", g.labels(x), [1]), axis=1)),
    "divide": lambda g, x, _: g("Add", x, g.wide(g("Div", 7, g("Add", g.labels(x), 1)))),
    "unique": _unique,
    "bincount": _bincount,
    "repeat": _repeat,
    "assign": _assign,
    "mark": _mark,
    "patches": _patches,
    "split": _split,
    "serialise": _serialise,
    "pool by code": _pool_by_code,
    "attend": _attend,
}
# These round, so they come last.
ENDINGS = {
    "softmax": lambda g, x: g("Softmax", x, axis=0),
    "mean": lambda g, x: g("Sub", x, g("ReduceMean", x, [0])),
    "product": lambda g, x: g("Mul", x, g("ReduceProd", g("Cos", x), [0])),
    "log of sum": lambda g, x: g("Sub", x, g("ReduceLogSumExp", g("Tanh", _with_a_row(g, x)), [0])),
    "norm": lambda g, x: g("BatchNormalization", x, *np.linspace(0.5, 2, 16).reshape(4, 4)),
    "count": lambda g, x: g.rows(x),
}


def program(path, names, rng, rows="n", is_sparse=False):
    """A sparse one starts with a count already, so its rows are followed when the file is converted."""
    g = Graph(is_sparse=is_sparse)
    if is_sparse:
        mask = g("Cast", g("Greater", g.column("x"), -1.0), to=INT32)
        listed, count = g("TrtconvSelectRows", mask, outputs=2, domain="trtconv")
        x = g(COUNTED, g("Gather", "x", listed), count, domain=MARKER_DOMAIN)
    else:
        x = g.kept("x")
    for name in names:
        x = STEPS[name](g, x, rng)
    return g.save(path, {"x": (FLOAT, [rows, 4])}, [x, ENDINGS[rng.choice(sorted(ENDINGS))](g, x)])


def frames(rng, rows=None):
    """Rows of which the first filter keeps most, one, none and all."""
    generator = np.random.default_rng(rng.randrange(2**32))
    for kept in ("most", "most", 1, 0, "all"):
        x = generator.integers(-6, 7, (rows or rng.randint(1, 14), 4)).astype(np.float32) / 2
        if kept != "most":
            x[:, 0] = np.abs(x[:, 0]) if kept == "all" else -2
            x[-1, 0] += 3 * (kept == 1)
        yield {"x": x}
