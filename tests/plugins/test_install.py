"""`cmake --install`, and programs that use what it gives."""

import subprocess
from pathlib import Path

import pytest

from tests.support.build_tree import build_settings, build_tree
from tests.support.plugin_host import lean_library
from trtconv.device import cuda

ROOT = Path(__file__).parents[2]
LINKED_HOST = """
#include <stdio.h>
#include <trtconv.h>
int getInferLibVersion(void);
int main(void) {
  const char* refusal = trtconv_register_plugins();
  printf("%d: %s", getInferLibVersion() / 10000, refusal ? refusal : "registered");
}
"""


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Installs, moves the result elsewhere, and gives a function that builds a project against it."""
    tree, settings = build_tree(), build_settings()
    cmake, folder = settings["CMAKE_COMMAND"], tmp_path_factory.mktemp("install")
    output_of(cmake, "--install", tree, "--prefix", folder / "first")
    prefix = (folder / "first").rename(folder / "my prefix")

    def run(source, binary):
        nvcc = Path(settings["CMAKE_CUDA_COMPILER"])
        options = f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DCMAKE_CUDA_FLAGS={settings['CMAKE_CUDA_FLAGS']}"
        output_of(cmake, "-S", source, "-B", binary, f"-DCMAKE_PREFIX_PATH={prefix}", *options)
        output_of(cmake, "--build", binary)

    return run


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_sample(build, gpu, tmp_path, monkeypatch):
    build(ROOT / "samples/cpp", tmp_path)
    if cuda.has_gpu() and not gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ending = "Its first row is 1 2 3 0." if gpu else "There is no GPU to compute it on."
    assert output_of(tmp_path / "shift").splitlines() == ["The output is 1x8x4x4.", ending]


def test_a_c_program_that_links_tensorrt_and_an_adapter(build, tmp_path):
    (tmp_path / "host.c").write_text(LINKED_HOST)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.26)
        project(host C)
        find_package(trtconv REQUIRED)
        foreach(adapter trt10 trt11)
          add_executable(${{adapter}} host.c)
          target_link_libraries(${{adapter}} "{lean_library(10)}" trtconv::${{adapter}})
        endforeach()
    """)
    build(tmp_path, tmp_path / "build")
    assert output_of(tmp_path / "build/trt10") == "10: registered"
    assert "Load libtrtconv_trt10.so instead" in output_of(tmp_path / "build/trt11")
