import json
import shutil
import subprocess

from samples import engines
from tests.support import graphs
from trtconv import native


def test_an_engine_is_built_again_only_when_it_is_stale(tmp_path, monkeypatch):
    def builds(kernel):
        text = "g (float[1,8,4,4] x, float[1,2,4,4] offset) => (float[1,8,4,4] y) { y = DeformConv(x, w, offset) }"
        model = graphs.write(tmp_path / "m.onnx", text, w=kernel)
        queue = json.dumps([["build", str(model), "-o", str(tmp_path / "m.engine")]])
        command = [engines.engine_python(), "-m", "benchmarks.engine_builds", queue]
        return "  built " in subprocess.run(command, check=True, capture_output=True, text=True).stderr

    kernel = graphs.random_arrays(w=(8, 8, 1, 1))["w"]
    assert [builds(kernel), builds(kernel), builds(-kernel)] == [True, False, True]
    (tmp_path / "m.engine").unlink()
    assert builds(-kernel)
    libraries = shutil.copytree(native.library_path("trtconv").parent, tmp_path / "lib")
    monkeypatch.setenv("TRTCONV_LIBRARY_DIR", str(libraries))
    assert not builds(-kernel)
    with (libraries / "libtrtconv.so").open("ab") as library:
        library.write(b"\0")
    assert builds(-kernel)
