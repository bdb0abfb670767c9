"""What only the compiled kernels can show."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from trtconv import native

pytestmark = pytest.mark.slow  # Disassembling the library takes over a minute.


@pytest.fixture(scope="module")
def kernels():
    """Our sm_90a kernels' instructions, by name."""
    tools = [
        path.parent
        for root in importlib.util.find_spec("nvidia").submodule_search_locations
        for path in Path(root).glob("*/bin/cuobjdump")
    ]
    environment = os.environ | {"PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]])}
    listing = subprocess.run(
        ["cuobjdump", "-sass", "-arch", "sm_90a", native.library_path("trtconv")],
        capture_output=True,
        text=True,
        env=environment,
    ).stdout
    found = {code.split()[0]: code for code in listing.split("Function : ")[1:] if code.startswith("_ZN7trtconv")}
    if not found:
        pytest.skip("the library was not built for sm_90a")
    return found


def test_no_kernel_touches_global_memory_before_the_earlier_ones_have_ended(kernels):
    """The compiler is free to move a read-only load ahead of the wait, which would be a race."""
    for name, code in kernels.items():
        before, wait, _ = code.partition("ACQBULK")
        assert wait, name
        assert "fill_inactive" in name or not re.search(r"\b(LDG|STG|LDGSTS|ATOMG|RED|UTMALDG)\b", before), name


def test_the_hopper_kernels_use_wgmma_and_tma(kernels):
    hopper = [code for name, code in kernels.items() if re.search(r"hopper_gemm|hopper_patches8convolve", name)]
    assert hopper
    assert all(re.search("[HI]GMMA", code) and "UTMALDG" in code for code in hopper)


def test_blended_registers_go_to_wgmma_or_to_mma(kernels):
    found = [code for name, code in kernels.items() if "small_offset_groups8convolve" in name]
    assert sum("HGMMA" in code for code in found) == sum("HMMA" in code for code in found) == len(found) / 2 > 0


def test_int8_runs_on_the_tensor_cores_in_both_loops(kernels):
    for loop, instruction in (("hopper_gemm", "IGMMA"), ("portable_gemm", "IMMA")):
        found = [code for name, code in kernels.items() if loop in name and "Int8Epilogue" in name]
        assert found and all(instruction in code for code in found)


def test_the_kernels_are_valid_source_for_sm_75(tmp_path):
    """A developer's build leaves it out, and its headers lack functions that later GPUs have."""
    nvcc = shutil.which("nvcc")
    if not nvcc or "fdevice-syntax-only" not in subprocess.check_output([nvcc, "--help"], text=True):
        pytest.skip("needs an nvcc on PATH that can check syntax alone")
    plugins = Path(__file__).parents[2] / "plugins"
    options = "-std=c++17 -arch=compute_75 -ptx -fdevice-syntax-only --expt-relaxed-constexpr --extended-lambda"
    command = [nvcc, *options.split(), "-DTRTCONV_HAS_SM90A=1", f"-I{plugins}", "-o", tmp_path / "nothing.ptx"]
    for source in sorted(plugins.rglob("*.cu")):
        done = subprocess.run([*command, source], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
