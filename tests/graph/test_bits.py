"""Bit operations as TensorRT gets them, held against NumPy."""

import functools
import os
import random

import numpy as np
import onnx
import pytest

import trtconv
from tests.support import graphs
from tests.support.row_programs import INT64, Graph, counted
from trtconv.converter import load_converted
from trtconv.graph import pipeline
from trtconv.graph.lowering import integers, quirks
from trtconv.runtime.cpu import CpuModel

ROUNDS = int(os.environ.get("TRTCONV_FUZZ_ROUNDS", "2"))
FUNCTIONS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}


def onnx_type(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def lowered(path, target=quirks.RTX):
    model = load_converted(path)
    pipeline.make_for_engine(model, pipeline.Settings(target=target))
    assert not {node.op_type for node in model.graph} & {"BitShift", *integers.BITWISE}
    return model


def numbers(dtype, count=40):
    ends = np.iinfo(dtype)
    drawn = np.random.default_rng(0).integers(ends.min, ends.max, count, dtype)
    return np.concatenate([np.array([ends.min, ends.min + 1, 0, 1, ends.max - 1, ends.max], dtype), drawn])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_random_chains_of_masks_and_shifts_are_exact(dtype, tmp_path):
    rng, g, x = random.Random(0), Graph(), numbers(dtype)
    found = [("x", x), (g("Neg", "x"), -x)]
    for _ in range(60):
        (a, first), (b, second), kind = rng.choice(found), rng.choice(found), rng.choice([*FUNCTIONS, "Mul", "Div"])
        if kind in ("Mul", "Div"):
            b = second = np.array(2 ** rng.randrange(1, 12), dtype)
        elif rng.random() < 0.6:
            b = second = np.array(rng.choice([0, 1, 255, 0x30C30C3, 2**30, -8, -1, rng.choice(x)]), dtype)
        functions = FUNCTIONS | {"Mul": np.multiply, "Div": lambda a, b: (a - np.fmod(a, b)) // b}
        found.append((g(kind, a, b), functions[kind](first, second)))
    path = g.save(tmp_path / "m.onnx", {"x": (onnx_type(dtype), ["n"])}, [name for name, _ in found])
    for got, (name, want) in zip(CpuModel(lowered(path))(x=x).values(), found, strict=True):
        np.testing.assert_array_equal(got, want, name)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_other_exporters_shift_in_unsigned_types(dtype, tmp_path):
    g, x, width = Graph(), numbers("int64", 70), np.iinfo(dtype).bits
    bits, amounts = x.astype(dtype), (np.arange(len(x)) % (width + 2)).astype(dtype)
    held, given = g("Cast", "x", to=onnx_type(dtype)), g("Cast", "amounts", to=onnx_type(dtype))
    results = {g("BitwiseNot", g("Add", held, held)): ~(bits + bits)}
    for direction, shift in (("LEFT", np.left_shift), ("RIGHT", np.right_shift)):
        for name, amount in ((given, amounts), *((np.array(n, dtype),) * 2 for n in (0, 3, width - 1))):
            results[g("BitShift", held, name, direction=direction)] = shift(bits, amount)
    ports = dict.fromkeys(("x", "amounts"), (INT64, [len(x)]))
    path = g.save(tmp_path / "m.onnx", ports, [g("Cast", name, to=INT64) for name in results])
    found = CpuModel(lowered(path))(x=x, amounts=amounts.astype(np.int64))
    for got, (name, want) in zip(found.values(), results.items(), strict=True):
        np.testing.assert_array_equal(got, want.astype(np.int64), name)
    trtconv.build(path, tmp_path / "m.engine", progress=False)


def test_tensorrt_8_shifts_unsigned_numbers_too(tmp_path):
    g, x = Graph(), numbers("int32")
    held = g("Cast", "x", to=onnx_type("uint64"))
    there = g("BitShift", held, np.uint64(40), direction="LEFT")
    back = g("Cast", g("BitShift", there, np.uint64(45), direction="RIGHT"), to=INT64)
    model = counted(g.save(tmp_path / "m.onnx", {"x": (INT64, ["n"])}, [back]), quirks.TRT8)
    np.testing.assert_array_equal(next(iter(CpuModel(model)(x=x).values())), x.astype(np.uint64) << 40 >> 45)


def morton(tmp_path, bits, more=None):
    g, code = Graph(), None
    for bit in range(bits):
        part = g("Mul", g("BitwiseAnd", "x", 2**bit), 4**bit)
        code = g("BitwiseOr", code, part) if code else part
    return g.save(tmp_path / "m.onnx", {"x": (INT64, ["n"])}, [more(g, code) if more else code])


def spread(x, bits):
    return sum((x >> bit & 1) << 3 * bit for bit in range(bits))


def kinds(model):
    return [node.op_type for node in model.graph if node.op_type not in ("Cast", "Identity")]


def test_a_space_filling_code_is_one_kernel(tmp_path):
    model, x = counted(path := morton(tmp_path, 16, lambda g, code: g("BitwiseXor", code, "x"))), numbers("int64")
    assert (kinds(model).count("TrtconvIntegerProgram"), len(kinds(model)) < 15) == (1, True)
    np.testing.assert_array_equal(*CpuModel(model)(x=x).values(), spread(x, 16) ^ x)
    trtconv.build(path, tmp_path / "m.engine", shapes={"x": ((1,), (9,), (99,))}, progress=False)
    assert "TrtconvIntegerProgram" not in kinds(counted(morton(tmp_path, 2)))


def test_tensorrt_8_gives_32_bits_of_a_code_or_says_that_it_cannot(tmp_path):
    x = np.arange(0, 2**10, 7)
    longer = CpuModel(counted(morton(tmp_path, 16), quirks.TRT8))
    np.testing.assert_array_equal(next(iter(longer(x=x).values())), spread(x, 16))
    with pytest.raises(trtconv.Error, match=r"layer 'n\d+' got an integer that it cannot compute exactly"):
        longer(x=np.array([2**11]))
    summed = CpuModel(counted(morton(tmp_path, 10, lambda g, code: g("ReduceSum", code)), quirks.TRT8))
    assert next(iter(summed(x=x[:9]).values())) == spread(x[:9], 10).sum()
    with pytest.raises(trtconv.Error, match="cannot compute exactly"):
        summed(x=np.full(20, 1023))


def test_tensorrt_8_refuses_a_shift_that_no_program_can_take(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", {"x": (INT64, [1] * 8)}, [g("Mul", "x", 2**20)])
    with pytest.raises(trtconv.Error, match=r"layer 'n0' \(Mul\): TensorRT 8 has no integers of 64 bits"):
        counted(path, quirks.TRT8)


def test_tensorrt_8_sorts_by_a_product_of_64_bits(tmp_path):
    g, x = Graph(), numbers("int32").astype(np.int64)
    keys = g("Add", g("Mul", "x", 1_000_003), g("Mod", "x", 7))
    path = g.save(tmp_path / "m.onnx", {"x": (INT64, [len(x)])}, [g("TopK", keys, [len(x)], outputs=2, largest=0)[1]])
    np.testing.assert_array_equal(*CpuModel(counted(path, quirks.TRT8))(x=x).values(), np.argsort(x, kind="stable"))


def random_step(g, rng, found):
    """On tensors that broadcast to [3, n]. Each divisor is odd, and not -1."""
    a, b, c = (rng.choice(found[-8:] if rng.random() < 0.7 else found) for _ in range(3))
    number = rng.choice([1, 5, -3, 255, 2**20, 2**31, -(2**40), 3**35, np.int64([[7], [2**33], [-1]])])
    narrow, divisor = (
        onnx_type(rng.choice(["bool", "uint8", "int8", "int16", "int32"])),
        g("BitwiseOr", g("BitwiseAnd", b, -4), 1),
    )
    test = rng.choice(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
    return rng.choice(
        [
            lambda: g(rng.choice([*FUNCTIONS, "Add", "Sub", "Mul"]), a, rng.choice([b, number])),
            lambda: g(rng.choice(["Div", "Mod"]), a, rng.choice([divisor, 8, 2**35 + 1])),
            lambda: g(rng.choice(["Neg", "BitwiseNot"]), a),
            lambda: g("Where", g("Xor", g(test, a, b), g("Not", g(test, c, number))), rng.choice([b, 9]), number),
            lambda: g("Cast", g("Cast", a, to=narrow), to=INT64),
            lambda: g("Gather", g("Add", a, "x"), g("Mod", "x", 3), axis=-1),
            lambda: g("Slice", g("Concat", g("Mul", "x", 3), g("Mul", "x", 2**41), axis=0), [1], [2**31 - 1], [0], [2]),
        ]
    )()


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_programs_keep_64_bits_on_every_tensorrt(seed, tmp_path):
    """Some have more leaves than a program has inputs, and more results that wait than it has registers."""
    g, rng, found = Graph(), random.Random(seed), ["x", "y"]
    for _ in range(rng.choice([20, 90])):
        found.append(random_step(g, rng, found))
    there, back = (functools.reduce(functools.partial(g, "BitwiseXor"), each) for each in (found, found[::-1]))
    digest = g("Add", there, g("Mul", back, 2**7))
    outputs = [g("Cast", half, to=onnx_type("int32")) for half in (digest, g("Div", digest, 2**32))]
    path = g.save(tmp_path / "m.onnx", {"x": (INT64, ["n"]), "y": (INT64, [3, 1])}, outputs)
    for target, dtype in ((quirks.TRT8, "int32"), (quirks.RTX, "int64")):
        feed = {"x": numbers(dtype).astype(np.int64), "y": np.int64([[-5], [0], [2**30]])}
        for got, want in zip(
            CpuModel(counted(path, target))(feed).values(), graphs.onnx_runtime(path, feed), strict=True
        ):
            np.testing.assert_array_equal(got, want, target)
