import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import graphs
from trtconv import cli

DETECTOR = """g (float[n,8,6,6] image, float[1] threshold) => (float[n,8,6,6] boxes) {
    ["head/offsets"] offset = Conv<pads=[1,1,1,1]>(image, v)
    ["head/dcn"] sum = mmcv.MMCVDeformConv2d<stride=[1,1], padding=[1,1], dilation=[1,1], groups=1, deform_groups=1>
        (image, offset, w)
    ["head/relu"] scores = Relu(sum)
    ["nms"] boxes = mmdeploy.TheirNMS<keep=5>(scores, threshold)
}"""


@pytest.fixture
def trtconv(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in a folder that holds a detector, its network alone, and inputs for that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    weights = {"v": graphs.random_arrays(v=(18, 8, 3, 3))["v"] / 16, "w": (8, 8, 3, 3)}
    graphs.write("detector.onnx", DETECTOR, 11, **weights)
    network = DETECTOR[: DETECTOR.index('["nms"]')].replace(", float[1] threshold", "").replace("boxes", "scores")
    graphs.write("model.onnx", network + "}", 11, **weights)
    np.savez("in.npz", **graphs.inputs_for("model.onnx"))

    def command(*arguments, status=0):
        before = {file: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()}
        monkeypatch.setattr(sys, "argv", ["trtconv", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            warnings.simplefilter("always", UserWarning)
            cli.main()
        out, err = capfd.readouterr()
        assert stop.value.code == status, err
        assert "Traceback" not in err
        assert not list(tmp_path.glob(".trtconv*"))
        if status:
            assert len(err.splitlines()) <= 6
            assert before == {file: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()}
        return SimpleNamespace(out=out, err=err)

    return command
