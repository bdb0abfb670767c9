"""The library's host code under AddressSanitizer and UBSan, on a GPU that only checks its launches.

For a longer fuzz, set TRTCONV_FUZZ_ROUNDS and TRTCONV_FUZZ_SEED.
"""

import itertools
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.random_layers import RandomLayers
from tests.support import fused
from tests.support.examples import BY_NAME, as_plugin, example_call
from tests.support.kernels import ARITHMETICS, DTYPES, arithmetic_of
from tests.support.packs import as_pack_plugin, square_pack
from trtconv import native
from trtconv_torch.calls import Call

ROUNDS = int(os.environ.get("TRTCONV_FUZZ_ROUNDS", 4000))
SORTING = ("voxelize", "hard_voxelize", "unique_rows", "sort_rows", "scatter_rows", "bev_pool")


def run_sanitized(*arguments, **settings):
    needs = subprocess.check_output(["ldd", native.library_path("sanitized")], text=True).split()
    environment = {
        "LD_PRELOAD": " ".join(path for name in ("/libasan", "/libstdc++") for path in needs if name in path),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at its end.
        "PYTHONMALLOC": "malloc",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-u", Path(__file__).with_name("sanitized_process.py"), *map(str, arguments)]
    done = subprocess.run(
        command,
        capture_output=True,
        errors="replace",
        env=os.environ | environment | settings,
        timeout=300 + ROUNDS / 50,
    )
    last = done.stdout.rstrip().rpartition("\n")[2]
    complaints = [line for line in done.stderr.splitlines() if not line.startswith(("trtconv layer", "this trtconv"))]
    assert done.returncode == 0, "\n".join([last, *complaints[:30]])
    return json.loads(last), done.stderr


def sanitized(*arguments):
    return run_sanitized(*arguments)[0]


@pytest.mark.parametrize("what", ["blobs", "attributes", "shapes"])
def test_fuzzed_input_is_accepted_or_refused(what):
    outcomes = sanitized(what, os.environ.get("TRTCONV_FUZZ_SEED", 0), ROUNDS)
    assert outcomes["accepted"] + outcomes["refused"] == ROUNDS
    assert min(outcomes.values()) > ROUNDS / 500


def layers(dtype):
    """The examples, and layers large enough for each of the kernels that a shape chooses."""

    def call(name, shapes, indices=(), **attributes):
        tensors = {
            port: torch.empty(shape, dtype=torch.int32 if port in indices else dtype, device="meta")
            for port, shape in shapes.items()
        }
        return Call(BY_NAME[name], [tensors.get(port.name) for port in BY_NAME[name].inputs], attributes)

    # CUB's sort wants a real GPU.
    yield from (example_call(name, dtype) for name in BY_NAME if name not in SORTING)
    for inputs, outputs, groups in [
        (1, 32, 1),
        (4, 64, 1),
        (32, 1, 1),
        (64, 4, 1),
        (32, 32, 1),
        (320, 320, 1),
        (56, 56, 56),
    ]:
        for kernel, stride in [(1, 1), (3, 1), (3, 2), (5, 1), (7, 1), (7, 2)]:
            window = {"group": groups, "strides": [stride] * 3, "pads": [kernel // 2] * 6}
            input, taps = (2, inputs, 32, 96, 96), [kernel] * 3
            yield call("conv", {"input": input, "weight": (outputs, inputs // groups, *taps)}, **window)
            yield call("conv_transpose", {"input": input, "weight": (inputs, outputs // groups, *taps)}, **window)
    for channels, groups, kernel in [(64, 1, 3), (64, 8, 3), (128, 16, 3), (512, 1, 3), (64, 1, 7), (256, 32, 5)]:
        input, weight, pads = (2, channels, 100, 168), (channels, channels, kernel, kernel), [kernel // 2] * 4
        offset = (2, 2 * groups * kernel**2, 100, 168)
        yield call("deform_conv", {"input": input, "offset": offset, "weight": weight}, offset_group=groups, pads=pads)
        yield call("conv", {"input": input, "weight": (27, *weight[1:])}, pads=pads)
        listed = {"pixels": (2, 1, 100, 168), "count": (1,)}
        yield call("masked_conv", {"input": input, "weight": weight, **listed}, listed, pads=pads)
        sampled = {
            "input": (2, 56, 56, channels),
            "offset": (2, 56, 56, offset[1]),
            "mask": (2, 56, 56, offset[1] // 2),
        }
        yield call("deform_sample", sampled, kernel_shape=[kernel] * 2, group=groups, pads=pads)
        yield call("group_norm", {"input": (2, 8 * channels, 16, 16, 16)}, groups=groups)
        sparse = {"features": (90_000, channels), "map": (27, 90_000), "weight": (channels, 27, channels)}
        yield call("sparse_conv", sparse, ["map"])
        cloud = {"features": (2, channels, 9000), "neighbours": (2, 8 * kernel, 9000), "positions": (2, 3, 9000)}
        yield call("flex_conv", {**cloud, "weight": (channels, 4, channels)}, ["neighbours"])
    levels = {"spatial_shapes": (4, 2), "level_start_index": (4,)}
    for channels, queries, points in [(32, 90_000, 4), (32, 1, 256), (8, 300, 8), (160, 900, 4), (5, 90_000, 256)]:
        weights = (2, queries, 4, 4 * points)
        shapes = {"value": (2, 90_000, 4, channels), **levels, "locations": (*weights, 2), "weights": weights}
        yield call("deform_attention", shapes, levels, points_per_level=[points] * 4)


def test_every_launch_fits_every_supported_gpu(tmp_path):
    cases = []
    for arithmetic in ARITHMETICS:
        with arithmetic_of(arithmetic):
            cases += map(as_plugin, layers(DTYPES[arithmetic]))
    for dtype, channels, side in itertools.product((torch.float16, torch.bfloat16), (64, 512), (7, 60, 400)):
        cases.append(as_pack_plugin(*square_pack(channels, side, dtype, "meta")))
    cases += [plugin for draw in fused.DRAWS.values() for plugin in fused.random_plugins(draw, 12)]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    assert sanitized("launches", tmp_path / "cases.json")["launches"] > 30 * len(cases)


def test_every_kernel_fits_every_gpu_that_it_supports_and_is_in_the_manual(tmp_path):
    pick, cases = random.Random(0), []
    for name in (
        ["conv"] * 60 + ["deform_conv"] * 120 + ["deform_sample", "deform_attention", "sparse_conv", "flex_conv"] * 8
    ):
        arithmetic = pick.choice(["fp16", *ARITHMETICS])
        with arithmetic_of(arithmetic):
            cases.append(
                as_plugin(RandomLayers(pick, 2 ** pick.randint(12, 26), DTYPES[arithmetic], "meta").call(name))
            )
    cases.append(as_pack_plugin(*square_pack(64, 20, torch.float16, "meta")))
    cases += fused.random_plugins(fused.random_conv, 12)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    counts = sanitized("kernels", tmp_path / "cases.json")
    assert len(counts) > 30 and all(counts.values()), counts
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    assert {name.split()[1] for name in counts} <= set(re.findall(r"`(\w+)`", manual))


@pytest.mark.parametrize("setting", ["0", "1"])
def test_a_setting_logs_each_choice_once(setting, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps([as_plugin(example_call("conv", torch.float16))] * 2))
    written = run_sanitized("launches", tmp_path / "cases.json", TRTCONV_LOG_KERNELS=setting)[1]
    lines = [line for line in written.splitlines() if line.startswith("trtconv layer")]
    start = "trtconv layer 'TrtconvConv', fp16 [2, 10, 4, 5, 6] to [2, 12, 4, 2, 6]: "
    if setting == "0":
        assert not lines
    else:
        assert len(set(lines)) == len(lines) and all(line.startswith(start) for line in lines)
        assert re.fullmatch(r"kernel gemm \(few_inputs=unsupported .* gemm=0\)", lines[0].removeprefix(start))
        assert lines[1].startswith(start + "tile 128x32 in the portable loop")


def test_the_fitting_script_can_reach_each_cost_constant():
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "plugins").rglob("*.c*"))
    written = re.findall(r"^TRTCONV_COST_CONSTANT\((\w+), ([\d.]+)\)", sources, re.MULTILINE)
    found = [(name, constant.value) for name, constant in native.cost_constants().items()]
    assert written and sorted(found) == sorted((name, float(value)) for name, value in written)
