"""An engine with several optimization profiles, and the choice among them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import trtconv
from tests.support import graphs, small_engine, stateful
from trtconv import profiles


def profile(*sizes):
    """Of the smallest, usual and largest (batch, side)."""
    return {name: [(n, channels, side, side) for n, side in sizes] for name, channels in (("x", 16), ("offset", 2))}


SEVERAL = [profile((1, 4), (1, 32), (2, 32)), profile((1, 4), (16, 4), (16, 8))]


@pytest.mark.parametrize(
    ("batch", "side", "index"), [(1, 32, 0), (2, 9, 0), (1, 8, 0), (2, 4, 1), (16, 8, 1), (3, 9, None), (1, 3, None)]
)
def test_the_nearest_profile_that_holds_the_shapes_is_chosen(batch, side, index):
    shapes = {name: array.shape for name, array in small_engine.case(batch, side, side)[0].items()}
    assert profiles.nearest_profile(SEVERAL, shapes) == index


def test_a_mistake_names_its_profile_and_inputs_between_profiles_are_refused(tmp_path):
    model, engine = small_engine.write_model(tmp_path), tmp_path / "m.engine"
    with pytest.raises(trtconv.Error, match=r"in profile 2 of 2.*'offset' has the dynamic shape"):
        trtconv.build(model, engine, shapes=[SEVERAL[0], {"x": SEVERAL[1]["x"]}])
    with pytest.raises(trtconv.Error, match=r"no profile for 'x' of 3x16x9x9.* to 2x16x32x32.*, or .* to 16x16x8x8"):
        trtconv.build(model, engine, shapes=SEVERAL, inputs=small_engine.case(3, 9, 9)[0])
    assert not engine.exists()


def test_each_profile_reaches_the_builder(tmp_path):
    model, engine = small_engine.write_model(tmp_path), tmp_path / "m.engine"
    sizes = []
    for shapes in (SEVERAL[0], SEVERAL):
        trtconv.build(model, engine, shapes=shapes, check=False)
        sizes.append(engine.read_bytes().count(b"dcn"))
    assert sizes[1] > sizes[0]


@pytest.mark.gpu
@pytest.mark.parametrize("contexts", [1, 4])
def test_calls_move_between_profiles(contexts, tmp_path):
    trtconv.build(small_engine.write_model(tmp_path), tmp_path / "m.engine", shapes=SEVERAL)
    engine = trtconv.Engine(tmp_path / "m.engine", contexts=contexts)
    assert engine.profiles == [{name: tuple(three) for name, three in each.items()} for each in SEVERAL]

    def call(seed):
        batch, side = [(1, 32), (16, 8), (2, 4), (2, 9)][seed // 3 % 4]  # A shape's third call replays a graph.
        inputs, y = small_engine.case(batch, side, side, seed)
        graphs.assert_same([engine(inputs)["y"]], [y])

    for seed in range(24):
        call(seed)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(96)))
    with pytest.raises(trtconv.Error, match="no profile for 'x' of 3x16x9x9"):
        engine(small_engine.case(3, 9, 9)[0])


@pytest.mark.gpu
def test_a_state_follows_each_profile(tmp_path):
    trtconv.build(stateful.write_model(tmp_path), tmp_path / "m.engine", shapes=[{"x": (1, 4)}, {"x": (6, 4)}])
    engine = trtconv.Engine(tmp_path / "m.engine", contexts=1)
    pairs = [(engine.sequence(), stateful.Stream(rows, rows)) for rows in (1, 6)]
    for sequence, stream in pairs * 4:
        x, want = stream.frame()
        assert (sequence(x=x)["y"] == want).all()
