"""ONNX's suppression and RoiAlign on our plugins in running engines, held against ONNX Runtime."""

import onnx
import pytest

import trtconv
from tests.support import graphs
from tests.support.box_graphs import by_class, frame, two_stages

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("write", "classes", "images"), [(by_class, 3, 2), (two_stages, 1, 1)])
def test_no_boxes_a_few_and_many(write, classes, images, tmp_path):
    path, sizes = write(tmp_path / "m.onnx"), (1, 500, 9000)
    profile = {"boxes": [(images, rows, 4) for rows in sizes], "scores": [(images, classes, rows) for rows in sizes]}
    trtconv.build(path, tmp_path / "m.engine", "fp32", profile)
    engine = trtconv.Engine(tmp_path / "m.engine")
    for rows, shift in ((9000, -1), (9000, -0.48), (9000, 1), (9000, -1), (7, 0)):
        feed = frame(rows, classes, images, shift)
        found = engine(feed)
        graphs.assert_same([found[port.name] for port in onnx.load(path).graph.output], graphs.onnx_runtime(path, feed))
