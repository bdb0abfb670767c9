import pytest

import trtconv
from trtconv.profiles import join_profiles, parse_shapes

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
