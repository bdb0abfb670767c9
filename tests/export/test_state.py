"""State is carried or refused by its name, caches and results are no state, and the model is left as it was."""

import collections
import copy
import functools
import gc
import itertools
import queue
import random
import threading
import types

import numpy as np
import onnx
import onnx_graphsurgeon
import pytest
import torch
from torch import nn

import trtconv
from tests.export.programs import Program
from tests.support.graphs import assert_same, ours
from trtconv.runtime.loading import load_runnable
from trtconv_torch import export
from trtconv_torch.exporting.snapshot import Snapshot
from trtconv_torch.internals import tracing

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
TRACKS = {}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


class Bank:
    __slots__ = ("kept",)
    shared = 0

    def __init__(self):
        self.kept = torch.zeros(3, 4)


def with_everything(function):
    model = Program(
        function, bank=Bank(), memory={}, frames=collections.deque(maxlen=2), count=0, first=True, last=None
    )
    model.pose, model.table, model.log = np.zeros(4, np.float32), (torch.zeros(3, 4),), []
    model.helper = types.SimpleNamespace(inner=[types.SimpleNamespace(level=0.0)])
    model.ticks = itertools.count()
    model.register_buffer("total", torch.zeros(3, 4))
    model.register_buffer("started", torch.tensor(False))
    model.register_buffer("steps", torch.zeros((), dtype=torch.long))
    return model


def in_place(m, x):
    m.total.data[1:].add_(x[1:] * 1e-9)
    return x + m.total


def in_a_slot(m, x):
    before, m.bank.kept = m.bank.kept, x
    return x - before


def in_a_tuple(m, x):
    return m.table[0].mul_(0.5).add_(x)


def in_a_dict(m, x):
    y = x + m.memory.get("bev", 0)
    m.memory["bev"] = x.detach()
    return y


def in_a_global(_, x):
    return x - TRACKS.setdefault("origin", x)


def in_a_class(_, x):
    Bank.shared += 1
    return x * (Bank.shared < 1000)


def in_a_queue(m, x):
    m.frames.append(x)
    return torch.stack(list(m.frames)).amax(0)


def key_frames(m, x):
    m.count += 1
    return x if m.count % 50 else -x


def counted_in_a_buffer(m, x):
    m.steps += 1
    return x * (m.steps < 1000)


def first_call(m, x):
    y, m.first = x * (2 if m.first else 1), False
    return y


def in_numpy(m, x):
    m.pose += 1e-9
    return x + torch.from_numpy(m.pose)


def far_down(m, x):
    m.helper.inner[0].level += 1e-9
    return x + m.helper.inner[0].level


def in_a_closure():
    previous = None

    def forward(_, x):
        nonlocal previous
        y, previous = x if previous is None else x + previous, x
        return y

    return forward


def from_the_second_frame(m, x):
    m.count += 1
    m.last = x if m.count == 1 else m.last + (x - m.last) / m.count
    return m.last


def in_a_ring(m, x):
    m.total[m.count] = x.sum(0)
    m.count = (m.count + 1) % 3
    return m.total * x


def flagged_in_a_buffer(m, x):
    if not m.started:
        m.total.copy_(x)
        m.started.fill_(True)
    return m.total.lerp_(x, 0.25) * 2


def in_a_new_object(m, x):
    m.log.append(x.mean())
    m.count, m.size = m.count + 1, x.shape
    if m.last is None:
        m.last = types.SimpleNamespace(gains=torch.arange(4.0), both=(x, x > 0))
    y = m.last.both[0] * m.last.gains + m.last.both[1]
    m.last.both = x + y.sin(), y > 0
    return y


def growing(m, x):
    m.log.append(x)
    return torch.stack(m.log).mean(0)


def growing_tensor(m, x):
    m.last = x if m.last is None else torch.cat([m.last, x])
    return m.last.sum(0)


def selected(m, x):
    y, m.last = x if m.last is None else x + m.last.sum(), x[x > 0]
    return y


def as_a_number(m, x):
    y, m.count = x + m.count, x.sum().item()
    return y


def with_a_view(m, x):
    if m.last is None:
        m.last = m.total[0]
    m.total.add_(x)
    return x + m.last


def assert_follows(model, path, frames, **options):
    """The file gives what the model goes on to give, so that must be as it was before the export."""
    report = export(model, frames[0], path, **options)
    sequence = load_runnable(path).sequence()
    got = [list(sequence(dict(zip(sequence.inputs, frame, strict=True))).values()) for frame in frames]
    for ours_, frame in zip(got, frames, strict=True):
        assert_same(ours_, [model(*copy.deepcopy(frame)).detach().clone().numpy()])
    sequence.reset()
    assert_same(list(sequence(dict(zip(sequence.inputs, frames[0], strict=True))).values()), got[0])
    return report


def frames_of(*shape, count=7):
    return [(torch.randn(shape),) for _ in range(count)]


@pytest.fixture(autouse=True)
def _no_global_state():
    yield
    TRACKS.clear()
    Bank.shared = 0


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (in_place, ["total"]),
        slow(in_a_slot, ["bank.kept"]),
        slow(in_a_tuple, ["table[0]"]),
        slow(in_a_dict, ["phase", "memory['bev']"]),
        slow(in_a_global, ["phase", "TRACKS['origin']"]),
        slow(in_a_queue, ["phase", "frames[0]", "frames[1]"]),
        slow(counted_in_a_buffer, ["steps"]),
        slow(in_a_class, ["phase", "Bank.shared"]),
        slow(first_call, ["phase"]),
        slow(in_numpy, ["phase", "pose"]),
        slow(far_down, ["phase", "helper.inner[0].level"]),
        slow(in_a_closure(), ["phase", "previous"]),
        (from_the_second_frame, ["phase", "count", "last"]),
        slow(in_a_ring, ["phase", "total"]),
        slow(flagged_in_a_buffer, ["phase", "total"]),
        (in_a_new_object, ["phase", "last.both[0]", "last.both[1]"]),
    ],
)
def test_state_is_carried(function, names, path):
    report = assert_follows(with_everything(function), path, frames_of(3, 4), check=False)
    assert sorted(report.state) == sorted(names)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (key_frames, "'count' is a Python value that steers"),
        (lambda m, x: x + next(m.ticks), "'ticks' decides"),
        (growing, "'log' still changes its size"),
        (growing_tensor, "'last' still changes its size"),
        slow(selected, "'last' has a size that depends on the data"),
        slow(as_a_number, "'count' is a Python value that depends on the inputs"),
        (with_a_view, "'last', 'total' share their memory"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_its_name(function, words, path):
    model = with_everything(function)
    with pytest.raises(trtconv.Error, match=f"keeps state that cannot be carried: {words}"):
        export(model, X, path, check=False)
    assert not (Bank.shared or model.count or model.log or model.total.any() or model.last is not None)
    assert next(model.ticks) == 0


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: np.random.default_rng(0), lambda kept: kept.random()),
        (lambda: np.random.RandomState(0), lambda kept: kept.normal()),
        (lambda: random.Random(0), lambda kept: kept.random()),
        (lambda: bytearray(1), lambda kept: kept.append(0) or len(kept)),
    ],
)
def test_state_that_no_attribute_shows_is_refused_and_restored(make, step, path):
    model = Program(lambda m, x: x * step(m.kept), kept=make())
    with pytest.raises(trtconv.Error, match="cannot be carried: 'kept' changes"):
        export(model, X, path, check=False)
    assert step(model.kept) == step(make())


def in_python_s_containers(m, x):
    m.waiting.put(x)
    older = m.waiting.get() if m.waiting.qsize() > 1 else 0
    last, m.local.last = getattr(m.local, "last", x), x * 2
    return x - older + last


def test_state_in_the_containers_of_python_s_library_is_carried(path):
    model = Program(in_python_s_containers, waiting=queue.Queue(), local=threading.local())
    export(model, X, path, input_names=["x"], check=False)
    assert model.waiting.empty() and not vars(model.local)
    sequence = load_runnable(path).sequence()
    for x in torch.randn(4, *X.shape):
        assert_same(list(sequence(x=x.numpy()).values()), [model(x).numpy()])


def test_a_small_state_is_not_known_to_python(path):
    def forward(m, x):
        y = x if m.steps == 0 else -x
        m.steps += 1
        return y

    with pytest.raises(trtconv.Error, match="branches on a tensor's value") as refusal:
        export(with_everything(forward), X, path, check=False)
    assert "follow" not in str(refusal.value)


@pytest.mark.slow
def test_a_first_call_that_the_example_hides_is_found(path):
    assert list(export(with_everything(first_call), 0 * X, path, check=False).state) == ["phase"]


@pytest.mark.slow
def test_a_warm_state_is_where_the_file_starts(path):
    model = with_everything(in_a_dict)
    model(X)
    assert_follows(model, path, frames_of(3, 4))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.mix, self.memory = nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, padding=1), None

    def forward(self, x):
        x = self.down(x)
        if self.memory is not None:
            x = x + self.memory.roll(1, 1)
        self.memory = self.mix(x).tanh()
        return self.memory.relu() + x


def test_both_branches_share_their_layers_and_the_state_follows_dynamic_axes(path, tmp_path):
    report = export(model := Recurrent(), torch.randn(1, 2, 6, 8), path, {"x": [0, 2, 3]})
    assert report.state["memory"] == ("memory__state", "memory__next") and len(report.checked) > 3
    kinds = collections.Counter(node.op_type for node in onnx.load(path).graph.node)
    assert (kinds["Conv"], kinds["Tanh"], kinds["If"]) == (2, 1, 0)
    graphsurgeon_copy = onnx_graphsurgeon.export_onnx(onnx_graphsurgeon.import_onnx(onnx.load(path)).cleanup())
    onnx.save(graphsurgeon_copy, path)
    sequence = load_runnable(path).sequence()
    for (x,) in frames_of(3, 2, 9, 5):
        with pytest.raises(trtconv.Error, match="shape"):
            sequence(x=torch.randn(3, 2, 9, 15) if model.memory is not None else torch.randn(2))
        assert_same(list(sequence(x=x).values()), [model(x).detach().numpy()])
    trtconv.build(path, tmp_path / "m.engine", "fp16", {"x": ((1, 2, 4, 4), (1, 2, 8, 8), (3, 2, 33, 16))})


@pytest.mark.slow
def test_a_first_frame_of_another_shape_is_refused(path):
    def forward(m, x):
        y, m.last = x[:1] if m.last is None else x + m.last, x
        return y

    with pytest.raises(trtconv.Error, match=r"output 0 has the shape \[3, 4\] on frame 2 and \[1, 4\] before"):
        export(with_everything(forward), X, path)


class Step(nn.Module):
    def forward(self, frame, hidden, cache=None, written=None):
        hidden = (frame + hidden).tanh()
        y = hidden * (cache["last"] if cache else 2)
        if written is not None:
            y, written[0] = y + written[0], y
        return {"y": y, "hidden": hidden, "rest": (frame.cos(), {"last": frame})}


def test_arguments_that_are_named_as_state(path):
    state, example = (
        {"hidden": None, "cache": ("rest", 1), "written": None},
        {"frame": X, "hidden": 0 * X, "written": [X[0]]},
    )
    report = export(Step(), example, path, {"frame": [0], "hidden": [0]}, state=state)
    assert sorted(report.state) == ["cache['last']", "hidden", "phase", "written[0]"] and not report.limits
    sequence, hidden, cache, written = load_runnable(path).sequence(), 0, None, [X[0]]
    for (x,) in frames_of(5, 4):
        want = Step()(x, hidden, cache, written)
        hidden, cache = want["hidden"], want["rest"][1]
        assert_same(list(sequence(frame=x).values()), [want["y"].numpy(), want["rest"][0].numpy()])


@pytest.mark.parametrize(
    ("state", "words"),
    [(["hiden"], "state names 'hiden'"), ({"hidden": "h"}, "is to be at 'h'"), (["cache"], "neither writes to")],
)
def test_a_wrong_pair_is_refused(state, words, path):
    with pytest.raises(trtconv.Error, match=words):
        export(Step(), (X, X), path, state=state)


def test_an_output_with_an_input_s_name_gets_another(path):
    export(Step(), (X, X), path, check=False)
    assert list(load_runnable(path).outputs)[:2] == ["y", "hidden_out"]


@functools.lru_cache
def positions(width):
    return torch.arange(width).sin()


def harmless(m, x):
    m.count += 1
    if m.count % 100 == 0:
        print(f"{m.count} frames, the last with the mean {m.total.mean().item()}")
    m.steps += 1
    m.log.append(x.mean())
    m.last = x.cos()
    if "ones" not in m.memory or m.memory["ones"].shape != x.shape:
        m.memory["ones"] = torch.ones_like(x).cumsum(0)
    m.bank.kept = m.bank.kept.to(x) + 0
    m.total.copy_(x.mean())
    return m.last * m.memory["ones"] + m.total[0] + m.bank.kept[0] + positions(x.shape[1])


def test_caches_counters_and_work_space_are_no_state_and_no_fake_tensor_stays(path):
    model, other = with_everything(harmless), torch.randn(7, 4)
    export(model, X, path, {"x": [0]}, ["x"])
    assert not (model.count or model.steps or model.log or model.memory or model.last is not None)
    assert not any(map(tracing.is_fake, [model.bank.kept, *gc.get_referents(positions)]))
    assert_same(ours(path, {"x": other}), [model(other).numpy()])


def test_the_search_stays_out_of_the_program_around_the_model(request):
    def forward(m, x):
        assert x.dim() == 2 and request
        return x

    names = [slot.name for slot in Snapshot({"": with_everything(forward)}).arrays]
    before, request.config.noted = Snapshot({"": Program(forward)}), True
    assert not before.changes() and sorted(names) == ["bank.kept", "pose", "started", "steps", "table[0]", "total"]


def test_an_argument_that_is_written_to_becomes_an_output(path):
    class Decoder(nn.Module):
        def forward(self, frame, cache, empty, batch):
            cache[0], cache[1] = frame + cache[0], frame.sin()
            empty["last"] = frame.cos()
            batch["logits"] = batch["points"] * 2
            return frame.sub_(1) * batch["logits"]

    export(Decoder(), (X, [X, None], {}, {"points": X}), path, output_names=["y"])
    got = load_runnable(path)(frame=X, cache_0=2 * X, batch_points=3 * X)
    want = dict(y=(X - 1) * 6 * X, frame_out=X - 1, cache_0_out=3 * X, cache_1_out=X.sin(), empty_last_out=X.cos())
    assert list(got) == list(want)
    assert_same(list(got.values()), [tensor.numpy() for tensor in want.values()])


def test_a_copy_into_an_argument_is_broadcast_and_cast(path):
    model = Program(lambda _, x, cache: cache.copy_(x[0] * 9) + x.sum())
    export(model, (X, torch.zeros(2, 4).int()), path, input_names=["x", "cache"], check=False)
    cache = torch.ones(2, 4).int()
    assert_same(ours(path, {"x": X, "cache": cache}), [model(X, cache).numpy(), cache.numpy()])


def test_state_in_an_object_that_is_passed_in_is_carried(path):
    model = Program(lambda _, x, cache: in_a_slot(cache, x))
    assert list(export(model, (X, types.SimpleNamespace(bank=Bank())), path).state) == ["input_1.bank.kept"]
