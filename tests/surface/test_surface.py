"""A program written against any release keeps working, and nothing is public by accident."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.surface import describe

ROOT = Path(__file__).parents[2]
every_release = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem
)


@pytest.fixture(scope="module")
def today():
    return describe.surface()


def takes_every_call(old, new):
    """Old parameters keep their places and their promised defaults, and new ones have defaults."""
    new = [needed if (needed := each.replace("Tensor? ", "Tensor ")) in old else each for each in new]
    new = [free if "=" in each and (free := f"{each.partition('=')[0]}=...") in old else each for each in new]

    def positional(parameters):
        return parameters[: next((i for i, each in enumerate(parameters) if each.startswith("*")), None)]

    in_place = positional(new)[: len(positional(old))] == positional(old)
    return in_place and set(old) <= set(new) and all("=" in each or "*" in each for each in set(new) - set(old))


@pytest.mark.parametrize(
    ("new", "kept"),
    [("a b=1 *", True), ("a b=1 c=2 * d=3", True), ("a c=2 b=1 *", False), ("a b=2 *", False), ("a b=1 * d", False)],
)
def test_what_counts_as_a_break(new, kept):
    assert takes_every_call(["a", "b=1", "*"], new.split()) == kept


@pytest.mark.parametrize(("new", "kept"), [("a=2", True), ("a=None b=1", True), ("a", False), ("b=1", False)])
def test_a_default_that_is_not_promised_may_change(new, kept):
    assert takes_every_call(["a=..."], new.split()) == kept


@every_release
def test_functions_take_the_calls_that_they_took(release, today):
    for name, old in json.loads(release.read_text())["functions"].items():
        assert takes_every_call(old, today["functions"][name]), name


@every_release
@pytest.mark.parametrize("part", ["report", "flags", "routes", "header"])
def test_nothing_is_taken_away(release, part, today):
    old = set(json.loads(release.read_text())[part])
    offered = {each for each in old if " needs " not in each}  # An option may cease to be required.
    assert offered <= {*today[part], *(re.sub(" = .*", " = ...", each) for each in today[part] if part == "flags")}
    if part == "flags":
        commands = {flag.split()[1] for flag in old}
        assert {flag for flag in today[part] if " needs " in flag and flag.split()[1] in commands} <= old


def test_the_reference_lists_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert {name.rpartition(".")[2] for name in describe.python_names()} <= words


def test_the_samples_use_only_public_names():
    public = {"trtconv", "trtconv_torch", *describe.python_names()}
    for path in (ROOT / "samples").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert {name for each in node.names if (name := prefix + each.name).startswith("trtconv")} <= public, (
                    path
                )


@pytest.mark.parametrize("option", ["--version", "--help", "build --help"])
def test_help_imports_nothing_heavy(option):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trtconv", *option.split()], capture_output=True, text=True
    )
    assert "trtconv" in done.stdout and not re.findall(r"\| +(numpy|onnx|cuda|torch|aiohttp)\b", done.stderr)


def test_public_submodules_need_no_import_of_their_own():
    script = "import trtconv; trtconv.native.library_path; trtconv.comparison.report.Report.load"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
