"""Suppression and RoiAlign as an engine gets them, against ONNX Runtime, and mmdeploy's nodes."""

import numpy as np
import pytest
import torch
import torchvision

import trtconv
from benchmarks.boxes import clustered
from tests.support import graphs, mmcv_extension
from tests.support.box_graphs import by_class, frame, ports, two_stages
from tests.support.row_programs import FLOAT, INT64, Graph, counted
from trtconv.runtime.cpu import CpuModel

PROFILE = {"boxes": ((1, 1, 4), (1, 50, 4), (1, 9000, 4)), "scores": ((1, 1, 1), (1, 1, 50), (1, 1, 9000))}


def assert_as_standard(path, feeds, **settings):
    model = counted(path, **settings)
    assert not {node.op_type for node in model.graph} & {"NonMaxSuppression", "NonZero", "RoiAlign"}
    runnable = CpuModel(model)
    for feed in feeds:
        want = graphs.onnx_runtime(path, feed)
        graphs.assert_same(list(runnable(feed).values())[: len(want)], want)
    assert len(want[0])


@pytest.mark.parametrize(("rows", "most", "centres"), [("n", 7, 0), (40, 2**63 - 1, 1), (40, 40, 0), ("n", 2**25, 0)])
def test_suppression_by_image_and_class(rows, most, centres, tmp_path):
    path = by_class(tmp_path / "m.onnx", rows, most, center_point_box=centres)
    assert_as_standard(path, [frame(40, shift=shift) for shift in (-1, -0.47, 1)])


def test_thresholds_and_a_limit_that_are_inputs(tmp_path):
    g, given = Graph(11), {"most": (INT64, []), "overlap": (FLOAT, [1]), "least": (FLOAT, [])}
    path = g.save(tmp_path / "m.onnx", ports(30) | given, [g("NonMaxSuppression", "boxes", "scores", *given)])
    settings = [(0, 0.5, 0), (-3, 0.5, 0), (4, 0, 0.5), (99, 0.2, -1)]
    feeds = [{"most": np.array(a), "overlap": np.float32([b]), "least": np.array(c, "f")} for a, b, c in settings]
    assert_as_standard(path, [frame(30) | feed for feed in feeds])
    trtconv.build(path, tmp_path / "m.engine", "fp16")


def test_filtered_boxes_are_suppressed_and_pooled(tmp_path):
    path = two_stages(tmp_path / "m.onnx")
    assert_as_standard(path, [frame(rows, 1, 1, shift) for rows, shift in ((9, -1), (1, 1), (80, 0))])
    trtconv.build(path, tmp_path / "m.engine", "fp16", PROFILE)


def test_more_boxes_than_a_capacity_are_an_overflow(tmp_path):
    runnable = CpuModel(counted(by_class(tmp_path / "m.onnx"), capacity={"n0": 10}))
    assert 0 < len(next(iter(runnable(frame(40, shift=-0.47)).values()))) <= 10
    with pytest.raises(trtconv.Error, match=r"(?s)n0.*42"):
        runnable(frame(40, shift=1))


@pytest.mark.parametrize("opset", [11, 16])
@pytest.mark.parametrize("options", ["", ", sampling_ratio=2, spatial_scale=0.8"])
def test_roi_align_where_tensorrt_lacks_it(opset, options, tmp_path):
    body = f"y = RoiAlign<output_height=2, output_width=3{options}>(x, boxes, images)"
    weights = {"boxes": np.float32([[-1, 0.5, 4, 7], [2, 2, 2.2, 9.3]]), "images": np.array([1, 0])}
    path = graphs.write(tmp_path / "m.onnx", f"g (float[n,3,6,5] x) => (float[] y) {{ {body} }}", opset, **weights)
    assert_as_standard(path, [graphs.inputs_for(path)])


def kept_by_outsiders(boxes, scores, threshold):
    if boxes.shape[1] == 4:
        return torchvision.ops.nms(boxes, scores, threshold)
    return mmcv_extension.nms_rotated(boxes, scores, None, None, None, threshold, False)


def test_mmdeploy_s_rotated_node(tmp_path):
    node = "y = mmdeploy.NMSRotated<iou_threshold=0.2, score_threshold=0.4>(boxes, scores)"
    path = graphs.write(
        tmp_path / "m.onnx", f"g (float[2,25,5] boxes, float[2,2,25] scores) => (int64[k,3] y) {{ {node} }}", 11
    )
    boxes, scores = torch.stack([clustered(25, 5, 5) for _ in range(2)]), torch.rand(2, 2, 25)
    want = [
        [image, kind, box]
        for image, kind in np.ndindex(2, 2)
        for box in kept_by_outsiders(boxes[image], scores[image, kind], 0.2).tolist()
        if scores[image, kind, box] > 0.4
    ]
    feed = {"boxes": boxes.numpy(), "scores": scores.numpy()}
    assert graphs.ours(path, feed)[0].tolist() == CpuModel(counted(path))(feed)["y"].tolist() == want


def batched(folder, columns, sets, options="", outputs="float[] dets, int64[] labels"):
    settings = "num_classes=3, background_label_id=1, iou_threshold=0.3, score_threshold=0.2, topk=14, keep_topk=9"
    names = ", ".join(port.split()[1] for port in outputs.split(", "))
    node = f"{names} = mmdeploy.TRTBatched{'Rotated' * (columns == 5)}NMS<{settings}{options}>(boxes, scores)"
    inputs = f"float[b,20,{sets},{columns}] boxes, float[b,20,3] scores"
    return graphs.write(folder / "m.onnx", f"g ({inputs}) => ({outputs}) {{ {node} }}", 11)


@pytest.mark.parametrize(("columns", "sets", "clips"), [(4, 1, 0), (4, 3, 1), (5, 1, 0)])
def test_mmdeploy_s_batched_nodes(columns, sets, clips, tmp_path):
    outputs = "float[] dets, int64[] labels" + ", int32[] index" * (columns == 4)
    path = batched(tmp_path, columns, sets, f", clip_boxes={clips}, return_index={int(columns == 4)}", outputs)
    boxes = clustered(3 * 20 * sets, columns, 20 * sets).view(3, 20, sets, columns) / (1 + 7 * clips)
    scores = torch.rand(3, 20, 3) * torch.tensor([1, 0.22, 0.1])[:, None, None]
    dets, labels, *index = graphs.ours(path, {"boxes": boxes.numpy(), "scores": scores.numpy()})
    for image in range(3):
        found = []
        for kind in (0, 2):
            own, merits = boxes[image, :, kind % sets], scores[image, :, kind]
            best = merits.topk(14).indices
            kept = [box for box in best[kept_by_outsiders(own[best], merits[best], 0.3)].tolist() if merits[box] > 0.2]
            own = own.clamp(0, 1) if clips else own
            found += [([*own[box].tolist(), merits[box].item()], kind, kind % sets * 20 + box) for box in kept]
        found = (sorted(found, key=lambda each: -each[0][-1]) + [([0] * (columns + 1), -1, -1)] * 9)[:9]
        for got, want in zip((dets, labels, *index), zip(*found, strict=True), strict=False):
            assert got[image].tolist() == list(want)
    assert labels.dtype == np.int64 and labels[0, 3] >= 0 > labels[1, -1]
    if sets > 1:
        shapes = {"boxes": (20, sets, columns), "scores": (20, 3)}
        profile = {name: [(batch, *shape) for batch in (1, 2, 4)] for name, shape in shapes.items()}
        trtconv.build(path, tmp_path / "m.engine", "fp16", profile)


def test_a_batched_node_whose_boxes_fit_no_classes_is_refused(tmp_path):
    with pytest.raises(trtconv.Error, match=r"(?s)TRTBatchedNMS.*boxes has shape \[\?, 20, 2, 4\]"):
        graphs.op_types(batched(tmp_path, 4, 2))
