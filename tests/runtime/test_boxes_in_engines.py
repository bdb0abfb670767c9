"""ONNX's suppression and RoiAlign on our plugins in running engines, held against ONNX's reference."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import trtconv
from tests.support import graphs
from tests.support.box_graphs import by_class, frame, two_stages

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("write", "classes", "images"), [(by_class, 3, 2), (two_stages, 1, 1)])
def test_no_boxes_a_few_and_many(write, classes, images, tmp_path):
    path, sizes = write(tmp_path / "m.onnx"), (1, 500, 9000)
    profile = {"boxes": [(images, rows, 4) for rows in sizes], "scores": [(images, classes, rows) for rows in sizes]}
    trtconv.build(path, tmp_path / "m.engine", "fp32", profile)
    engine, reference = trtconv.Engine(tmp_path / "m.engine"), ReferenceEvaluator(str(path))
    for rows, shift in ((300, -1), (300, -0.48), (300, 1), (300, -1), (7, 0)):
        feed = frame(rows, classes, images, shift)
        feed["scores"] -= np.arange(rows, dtype=np.float32) * 1e-5  # The reference breaks ties in another way.
        found = [engine(feed)[name] for name in reference.output_names]
        if shift == -1:
            assert [len(each) for each in found] == [0, 0]
        else:
            graphs.assert_same(found, reference.run(None, feed))
