"""What is committed installs as a wheel and from a git address, and builds the demo's model outside any checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from trtconv.building import backend

ROOT = Path(__file__).parents[1]
LENT = re.compile(r"torch(vision)?$|triton$|nvidia-|tensorrt")  # Gigabytes. pip installs all other packages anew.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
    pytest.mark.skipif(not backend.installed_modules(), reason="needs TensorRT in this Python"),
]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # With the folder and the GPUs of `make test`, ccache serves the kernels.
    environment = {"SKBUILD_BUILD_DIR": "build/dev", "SKBUILD_CMAKE_DEFINE": "TRTCONV_WITHOUT_GPU=90a"} | environment
    environment |= {"TRTCONV_ENGINE_PYTHON": "", "TRTCONV_LIBRARY_DIR": ""}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder / "env", cwd=folder)
    (lent := folder / "lent").mkdir()
    for package in metadata.distributions():
        for top in {file.parts[0] for file in package.files} - {".."} if LENT.match(package.name) else ():
            if not (lent / top).is_symlink():
                (lent / top).symlink_to(package.locate_file(top))
    (site,) = folder.glob("env/lib/python*/site-packages")
    (site / "lent.pth").write_text(f"{lent}\n")
    return folder / "env/bin"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_builds_the_demo(way, tmp_path):
    programs, source, work = new_environment(tmp_path), tmp_path / "source", tmp_path / "work"
    run("git", "clone", "--quiet", ROOT, source, cwd=tmp_path)
    shutil.copytree(source / "samples", work / "samples")
    if way == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ".", cwd=source)
        (address,) = (path.as_uri() for path in tmp_path.glob("trtconv-*-py3-none-*.whl"))
    else:
        address = f"git+file://localhost{source}"
    run(programs / "pip", "install", "--no-compile", f"trtconv[torch] @ {address}", "torchvision", cwd=work)
    shutil.rmtree(source)

    where = "import trtconv, trtconv_torch; print(trtconv_torch.__file__, trtconv.native.library_path('trtconv'))"
    assert all(
        Path(path).is_relative_to(tmp_path / "env") for path in run(programs / "python", "-c", where, cwd=work).split()
    )
    run(programs / "python", "-m", "samples.centernet", cwd=work)
    for precision in ("fp32", "fp16"):
        assert b"TrtconvDeformConv" in (work / f"build/samples/centernet.{precision}.engine").read_bytes()
    run(programs / "trtconv", "package", "build/samples/centernet.onnx", "-o", "deploy", cwd=work)
    assert (work / "deploy/start.sh").exists()
