"""Dynamic axes stay dynamic, or the file says where they do not."""

import json
import logging
import numbers
import warnings

import einops
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import trtconv
from tests.export.programs import Program
from tests.support.graphs import assert_same, onnx_runtime, ours
from trtconv import converter, limits
from trtconv.runtime.loading import load_runnable
from trtconv_torch import export

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@torch.no_grad()
def check(model, path, *shape):
    x = torch.randn(shape)
    assert_same(ours(path, {"x": x}), [model.eval()(x).numpy()])


def padded(_, x):
    if x.shape[2] % 8:  # the decision
        x = functional.pad(x, (0, 0, 0, 8 - x.shape[2] % 8))
    return x + 1


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    path = tmp_path_factory.mktemp("limited") / "model.onnx"
    with pytest.warns(match=r"x.shape\[2\] % 8 == 0\n  at .*test_shape_limits.py, line \d+: .*# the decision"):
        export(Program(padded), torch.randn(1, 2, 16, 4), path, {"x": [0, 2]}, ["x"])
    return path


def test_an_input_outside_the_limits_is_refused_with_the_line(limited):
    check(Program(padded), limited, 3, 2, 24, 4)
    with pytest.raises(trtconv.Error, match=r"1x2x20x4.*% 8 == 0 \(test_shape_limits.py, line \d+\)"):
        ours(limited, {"x": torch.randn(1, 2, 20, 4)})
    assert b"tests/export" not in limited.read_bytes()


def test_only_the_three_shapes_of_a_profile_must_be_within_the_limits(limited, tmp_path):
    shapes = [(1, 2, 8, 4), (2, 2, 16, 4), (4, 2, 64, 4)]
    assert converter.checked_profiles(converter.load_converted(limited), {"x": shapes})
    for index in range(3):
        outside = [(*shape[:2], shape[2] + (place == index), 4) for place, shape in enumerate(shapes)]
        with pytest.raises(trtconv.Error, match="shape limits"):
            trtconv.build(limited, tmp_path / "model.engine", shapes={"x": outside})


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"standard": True}, {"tensorrt8": True}])
def test_limits_survive_conversion(limited, path, options):
    trtconv.convert(limited, path, **options)
    with pytest.raises(trtconv.Error, match="shape limits"):
        converter.checked_profiles(converter.load_converted(path), {"x": (1, 2, 20, 4)})


@pytest.mark.gpu
def test_an_engine_refuses_an_input_between_the_shapes_of_its_profile(limited, tmp_path):
    trtconv.build(limited, tmp_path / "m.engine", shapes={"x": [(1, 2, 8, 4), (1, 2, 16, 4), (2, 2, 32, 4)]})
    engine = trtconv.Engine(tmp_path / "m.engine")
    assert engine(x=torch.zeros(2, 2, 24, 4).numpy())["output"].shape == (2, 2, 24, 4)
    with pytest.raises(trtconv.Error, match="shape limits"):
        engine(x=torch.zeros(2, 2, 20, 4).numpy())


def test_limits_in_an_engines_name():
    many = [limits.Limit(("!=", ("size", "x", 0), n), f"{hash(str(n)):x}{hash(str(-n)):x}.py") for n in range(300)]
    assert limits.of_engine(limits.network_name(many[:3])) == tuple(many[:3])
    shortened = limits.of_engine(limits.network_name(many))
    assert [limit.condition for limit in shortened] == [limit.condition for limit in many]
    assert limits.of_engine("Unnamed Network 0") == ()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[", "damaged"),
        (json.dumps({"version": 2}), "version 2"),
        (json.dumps({"version": 1, "limits": [{"condition": ["print", 1], "origin": ""}]}), "damaged"),
        (json.dumps({"version": 1, "limits": [{"condition": "1 == 1", "origin": ""}]}), "damaged"),
    ],
)
def test_limits_that_cannot_be_read_are_refused(limited, path, text, words):
    model = onnx.load(limited)
    onnx.helper.set_model_props(model, {limits.KEY: text})
    onnx.save(model, path)
    with pytest.raises(trtconv.Error, match=words):
        ours(path, {"x": torch.randn(1, 2, 16, 4)})


@pytest.mark.parametrize("check_it", [True, False])
def test_an_ordinary_model_exported_at_batch_one_has_no_limits(path, check_it):
    def forward(m, x):
        tokens = m.norm(m.conv(x)).flatten(2).transpose(1, 2).contiguous()
        tokens = m.attention(tokens, tokens, tokens, need_weights=False)[0] / len(x)
        maps = tokens.transpose(1, 2).reshape(int(tokens.numel() / tokens[0].numel()), -1, *x.shape[2:])
        return functional.adaptive_avg_pool2d(maps, (2, 3))

    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = Program(forward, conv=nn.Conv2d(3, 8, 3, padding=1), norm=nn.BatchNorm2d(8), attention=attention)
    assert export(model, torch.randn(1, 3, 4, 6), path, {"x": [0, 2, 3]}, ["x"], check=check_it).limits == ()
    check(model, path, 1, 3, 1, 2)
    check(model, path, 19, 3, 7, 5)
    assert "len" not in globals() and "int" not in globals()


def test_a_decision_that_follows_from_a_harmless_guard_is_still_a_limit(path):
    def forward(_, x):
        y = x.transpose(0, 1).contiguous()
        return y * 2 if x.shape[0] == 1 else y

    with pytest.warns(match=r"x.shape\[0\] >= 2"):
        export(Program(forward), torch.randn(3, 4), path, {"x": [0]}, ["x"], check=False)


def allowed(function, example, path, sizes=range(12), **options):
    """The lengths of a vector that the limits let through."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = export(
            Program(lambda _, x: function(x)), torch.ones(example), path, {"x": [0]}, ["x"], **options
        ).limits
    return [size for size in sizes if all(limit.holds({"x": (size,)}) for limit in found)]


def test_branches_that_agree_on_the_example_are_still_a_limit(path):
    assert allowed(lambda x: x[0] if len(x) == 1 else x.mean(), 3, path, range(1, 4)) == [2, 3]
    assert allowed(lambda x: x[0] if len(x) == 1 else x.mean(), 1, path) == [1]


def test_a_rare_size_is_a_limit(path):
    sizes = 70_399, 70_400, 70_719, 70_720
    assert allowed(lambda x: -x if torch.tensor(x.shape).prod() > 9 else x, 4, path, check=False) == list(range(10))
    assert allowed(lambda x: -x if len(x) // 320 == 220 else x, 9, path, sizes, check=False) == [70_399, 70_720]


def only_logs(x):
    if len(x) == 1:
        print("one row")
    if len(x) % 2:
        warnings.warn("an odd number of rows", stacklevel=1)
    return torch.sin(x) if len(x) > 5 else x.sin()


def two_decisions(x):
    small, even = bool(len(x) <= 5), bool(len(x) % 2 == 0)
    return x * (2 if small and even else 3)


def other_constant(x):
    return x * torch.tensor([2.0] if len(x) > 5 else [3.0])


def other_key(x):
    return {"large" if len(x) > 5 else "small": x.sin()}


def test_a_decision_is_dropped_only_if_its_branches_trace_to_the_same_graph(path):
    assert allowed(only_logs, 8, path, check=False) == list(range(12))
    assert not {2, 4} & {*allowed(two_decisions, 7, path, check=False)}
    for function in (other_constant, other_key):
        assert allowed(function, 7, path, check=False) == list(range(6, 12))


def in_messages(x):
    text = f"{len(x)} rows of {x.shape}, or {len(x) / 3:.1f} triples"
    text += " and no more"
    logging.getLogger(__name__).error("%s: %d", text, len(x))
    print("%d rows" % len(x))  # noqa: UP031
    return x.sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {"4x1": 2}.get(f"{len(x)}x1", 3),
        lambda x: x * int(str(x.shape[0])[-1]),
        lambda x: x * (2 if json.dumps(str(x.shape)).count("4") else 3),
        lambda x: x * {4: 2}.get(x.shape[0], 3),
    ],
)
def test_a_size_in_text_or_as_a_key_is_limited(path, function):
    assert allowed(function, 7, path, check=False) == [7]


def test_einops_keeps_its_sizes_dynamic(path):
    assert allowed(lambda x: einops.repeat(x, "n -> (n 2)"), 7, path, range(1, 5), check=False) == [1, 2, 3, 4]


def test_a_size_in_a_message_is_not_limited(path):
    assert allowed(in_messages, 7, path, check=False) == list(range(12))


def test_a_size_is_a_number_to_isinstance(path):
    def forward(_, x):
        n = x.shape[0]
        x = x + isinstance(n, int) + 2 * isinstance(x.size(0), (tuple, int)) + 4 * isinstance(n, numbers.Integral)
        return x + 8 * isinstance(n / 2, float) + 16 * isinstance(n > 2, bool) + 32 * isinstance(n, (float, str))

    assert not export(Program(forward), torch.randn(3, 4), path, {"x": [0]}, ["x"], check=False).limits
    check(Program(forward), path, 5, 4)


def _parses_an_error(_, x):
    try:
        raise ValueError(f"{x.shape[0]}")
    except ValueError as error:
        return x * int(str(error))


def _writes_to_a_copy(_, x):
    y = x + 1
    y[:, :2].T[:, :3].reshape(-1).zero_()
    y[:4].T.contiguous().relu_()
    return y


def _writes_to_the_only_copy(_, x):
    return (x + 1).T.contiguous().relu_()


@pytest.mark.parametrize(
    ("function", "allowed"),
    [(_parses_an_error, [5]), (_writes_to_a_copy, [2, 5, 9]), (_writes_to_the_only_copy, [1, 2, 5, 9])],
)
def test_a_size_that_steers_the_code_without_a_branch_is_limited(path, function, allowed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = export(Program(function), torch.randn(5, 4), path, {"x": [0]}, ["x"], check=False).limits
    assert [size for size in (1, 2, 5, 9) if all(limit.holds({"x": (size, 4)}) for limit in found)] == allowed
    check(Program(function), path, allowed[0], 4)


def test_a_tensor_as_text_may_only_be_shown(path):
    def shown(_, x):
        logging.debug(f"the sum is {x.sum():.2f} of {x}")
        return x + 1

    def as_a_key(_, x):
        return x * {"tensor(1.)": 2}.get(str(x.max()), 1)

    export(Program(shown), torch.ones(2), path, check=False)
    with pytest.raises(trtconv.Error, match=r"(?s)tensor into text.*line \d+"):
        export(Program(as_a_key), torch.ones(2), path, check=False)


def test_a_decision_that_leaves_no_guard_is_found_by_the_check(path):
    model = Program(lambda _, x: x + (not torch.compiler.is_exporting() and x.shape[0] == 1))
    with pytest.warns(match=r"x.shape\[0\] >= 2 \(it differs from the model at x:1x4"):
        export(model, torch.randn(3, 4), path, {"x": [0]}, ["x"])
    check(model, path, 2, 4)


def test_a_followed_value_fixes_an_axis_only_if_the_size_changes_it(path):
    with pytest.warns(match=r"x.shape\[0\] == 9\n  at .*count_nonzero"):
        model = Program(lambda _, x: x / x.count_nonzero().item())
        export(model, torch.rand(9, 2), path, {"x": [0]}, ["x"], follow_example=True)
    model = Program(lambda _, x: x * x.amax(0).tolist()[1])
    assert export(model, torch.rand(9, 2), path, {"x": [0]}, ["x"], follow_example=True).limits == ()


def test_an_image_resized_by_its_longest_side_has_python_s_shape_in_the_file_and_for_an_engine(path):
    def forward(_, x):
        scale = 48 / max(x.shape[2:])
        x = functional.interpolate(x, [int(size * scale) for size in x.shape[2:]], mode="bilinear")
        return x[..., : int(x.shape[3] * 0.7)] if int(x.shape[2] * 0.7) > 2 else x

    model, profile = Program(forward), {"x": [(1, 1, 16, 16), (1, 1, 20, 30), (1, 1, 40, 140)]}
    with pytest.warns(match="shape limits"):
        export(model, torch.randn(1, 1, 20, 30), path, {"x": [2, 3]}, ["x"], check=False)
    trtconv.convert(path, typed := path.with_name("typed.onnx"), precision="fp32", shapes=profile)
    for runnable in (load_runnable(path), lambda x: {"output": onnx_runtime(typed, {"x": x.numpy()})[0]}):
        for width in range(40, 56):
            x = torch.randn(1, 1, 20, width)
            assert_same([runnable(x=x)["output"]], [model(x).numpy()], 1e-4)
    trtconv.build(path, path.with_name("model.engine"), "fp16", profile)


def test_chunks_of_a_dynamic_axis(path):
    model = Program(lambda _, x: torch.sub(*x.chunk(2)))
    with pytest.warns(match=r"x.shape\[0\] % 2 == 0"):
        export(model, torch.randn(4, 3), path, {"x": [0]}, ["x"])
    check(model, path, 10, 3)


def test_sizes_kept_in_tensors_are_read_back(path):
    def forward(m, x):
        maps = [x, functional.avg_pool2d(x, 2)]
        sizes = torch.stack([torch._shape_as_tensor(level)[2:] for level in maps])
        tokens = torch.cat([level.flatten(2) for level in maps], 2)
        torch._check_tensor_all(sizes.prod(1).sum() == tokens.shape[2])
        total = 0
        for part, (height, width) in zip(tokens.split(sizes.prod(1).tolist(), 2), sizes, strict=True):
            part = part.view(-1, 2, height, int(width)) * torch.linspace(0.5, width - 0.5, width)
            total = total + part.cummax(2).values.mean((2, 3)) * (m.gain if m.gain > 1 else 0)
        return total

    model = Program(forward)
    model.register_buffer("gain", torch.tensor(3.0))
    assert export(model, torch.randn(1, 2, 6, 4), path, {"x": [0]}, ["x"]).limits == ()
    check(model, path, 3, 2, 6, 4)
    export(model, torch.randn(1, 2, 6, 4), path, {"x": [3]}, ["x"])
    check(model, path, 1, 2, 6, 11)


def test_attention_with_a_learned_bias(path):
    def forward(m, x):
        heads = x.unflatten(2, (2, 8)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, m.bias[torch.arange(2)][None])
        return mixed.transpose(1, 2).contiguous().view(x.shape)

    model = Program(forward, bias=nn.Parameter(torch.randn(2, 4, 4)))
    export(model, torch.randn(1, 4, 16), path, {"x": [0]}, ["x"])
    check(model, path, 3, 4, 16)
