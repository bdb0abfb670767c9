import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trtconv
from trtconv.profiles import join_profiles, parse_profiles, parse_shapes

ONE = {"x": (1, 3, 8)}
TWO = {"x": (1, 3, 8), "y": (4,)}


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("x:1x3x8", ONE),
        (" x : 1 X 3 X 8 \r\n", ONE),
        ("x=1*3*8", ONE),
        ("x:1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}8", ONE),
        ("x:[1,3,8]", ONE),
        ("x:(1, 3, 8)", ONE),
        ("'x':1x3x8,", ONE),
        ("\N{ZERO WIDTH NO-BREAK SPACE}x:1x3x8", ONE),
        ("x:1x3x8,y:4", TWO),
        ("x:1,3,8; y:(4,)", TWO),
        ("x:1x3x8 y:4", TWO),
        ("x:[1,3,8] y:[4]", TWO),
        ("1x3x8", {"": (1, 3, 8)}),
        ("input:0:1x3", {"input:0": (1, 3)}),
        ("onnx::Conv_0:1x3,input.1:2", {"onnx::Conv_0": (1, 3), "input.1": (2,)}),
        ("0:1x3,1:2x4", {"0": (1, 3), "1": (2, 4)}),
        ("my input:1x3", {"my input": (1, 3)}),
        ('"a,b":1x3', {"a,b": (1, 3)}),
    ],
)
def test_spelling(text, want):
    assert parse_shapes([text]) == want


@pytest.mark.parametrize(
    "text", ["", "x", "x:", "x:1x", "x:-1x3", "x:1x?x3", "x:1.5x3", "x:Nx3", "x:1x3,x:1x4", "x:1x3x,y:4", "x:1xHxW y:4"]
)
def test_refusal(text):
    with pytest.raises(trtconv.Error, match="shape"):
        parse_shapes([text])


def test_a_shape_that_is_left_out_is_the_nearest_one():
    assert join_profiles({"x": (1,)}, {"y": (2,)}, {"x": (4,)}) == {"x": ((1,), (4,), (4,)), "y": ((2,), (2,), (2,))}


def test_an_input_s_second_shape_is_of_a_second_profile():
    found = parse_profiles(["x:1", "y:5"], [], ["x:2,y:6", "x:9"])
    assert found == [{"x": ((1,), (size,), (size,)), "y": ((5,), (6,), (6,))} for size in (2, 9)]
    with pytest.raises(trtconv.Error, match="--min-shapes gives 'x' 2 shapes, but there are 3 profiles"):
        parse_profiles(["x:1", "x:2"], [], ["x:1", "x:2", "x:3"])


NAMES = st.from_regex(r"[A-Za-z_/][A-Za-z0-9_./]{0,8}(::[A-Za-z_]{1,4}|:0)?", fullmatch=True)
SHAPES = st.dictionaries(NAMES, st.lists(st.integers(0, 2**31), min_size=1, max_size=5).map(tuple), min_size=1)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=HealthCheck)


@seeded
@given(SHAPES, st.sampled_from(["x", "X", " x ", "*"]), st.sampled_from([",", ", ", ";"]), st.sampled_from(["", "'"]))
def test_written_shapes_are_read_back(shapes, times, comma, quote):
    text = comma.join(f"{quote}{name}{quote}:{times.join(map(str, shape))}" for name, shape in shapes.items())
    assert parse_shapes([text]) == shapes


@seeded
@given(st.text("ab01-?xX*,;:=()[]'\" \n\0\N{ARABIC-INDIC DIGIT ONE}", max_size=24))
def test_any_text_is_refused_or_gives_only_numbers_that_it_holds(text):
    try:
        shapes = parse_shapes([text])
    except trtconv.Error as error:
        assert "shape" in str(error)
    else:
        assert {size for shape in shapes.values() for size in shape} <= set(map(int, re.findall("[0-9]+", text)))


@pytest.mark.parametrize("filling", [" ", "1", "1x", ":", ",", "(", "a:1 ", "'"])
def test_a_long_run_before_a_mistake(filling):
    with pytest.raises(trtconv.Error, match="shape"):
        parse_shapes([f"x:1{filling * 20_000}!"])
