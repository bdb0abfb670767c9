"""Tests for no boxes: the general branch is exported where it is proved to give the same, and only there."""

import pytest
import torch
import torchvision

import trtconv
from tests.export.programs import Program
from tests.support.graphs import assert_same, ours
from trtconv_torch import export

BOXES = torch.rand(6, 4, generator=torch.Generator().manual_seed(0)).cumsum(1)
# None, one and all are above both thresholds, and some between them.
SCORES = [[0.0] * 6, [0.9, 0, 0, 0, 0, 0], [0.9, 0.8, 0.7, 0.95, 0.75, 0.85], [0.4, 0.3, 0, 0, 0.45, 0]]
EXAMPLE = BOXES, torch.tensor([0.9, 0.1, 0.7, 0.3, 0.8, 0.4])
SLOW = pytest.mark.slow


class Boxes:
    def __init__(self, tensor):
        self.tensor = (tensor.reshape(0, 4) if tensor.numel() == 0 else tensor).clone()

    def __len__(self):
        return self.tensor.shape[0]


def in_a_class(_, boxes, scores):
    kept = Boxes(boxes[scores > 0.5])
    if len(kept):
        kept.tensor[:, 2:] -= kept.tensor[:, :2]
    return kept.tensor


def _best(boxes, scores):
    selected = []
    if scores.shape[0] > 0:
        scores, order = scores.topk(min(4, len(scores)))
        selected = order[torchvision.ops.nms(boxes[order], scores, 0.5)]
    return selected


def in_the_caller(_, boxes, scores):
    """The function gives a list or a tensor, which its caller treats alike."""
    boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
    return boxes[_best(boxes, scores)]


def skipping_classes(_, boxes, scores):
    found, total = [], boxes.new_zeros(4)
    for mask in (scores > 0.5, (scores > 0.2) & (scores <= 0.5)):
        if not mask.any():
            continue
        found.append(boxes[mask] * 2)
    return (torch.cat(found) if found else boxes.new_zeros(0, 4)), total


def summing(_, boxes, scores):
    mask, cells = scores > 0.5, boxes.new_zeros(3, 4)
    if mask.sum() == 0:
        return cells, torch.zeros(4)
    return cells.index_add_(0, (scores[mask] * 3).long(), boxes[mask]), boxes[mask].sum(0)


def squeezing(_, boxes, scores):
    top = scores[scores > 0.2].squeeze(-1)
    return top.masked_select(top >= torch.tensor([0.5]))[:4]


def skipping_a_filter(_, boxes, scores):
    assert (scores >= 0).all()
    if not (mask := scores > 0.5).all():
        boxes = boxes[mask]
    if len(boxes) > 0:
        assert boxes.shape[1] == 4
    return boxes * 2


@pytest.mark.parametrize(
    "function",
    [
        in_the_caller,
        skipping_a_filter,
        *(pytest.param(each, marks=SLOW) for each in (in_a_class, skipping_classes, summing, squeezing)),
    ],
)
def test_the_general_branch_serves_every_count(function, tmp_path):
    path = tmp_path / "model.onnx"
    export(Program(function), EXAMPLE, path, input_names=["boxes", "scores"], check=False)
    for scores in map(torch.tensor, SCORES):
        want = function(None, BOXES, scores)
        want = [each.numpy() for each in (want if isinstance(want, tuple) else [want])]
        assert_same(ours(path, {"boxes": BOXES, "scores": scores})[: len(want)], want)


def a_placeholder(_, boxes, scores):
    kept = boxes[scores > 0.5]
    return kept if len(kept) else torch.zeros(1, 4)


def another_type(_, boxes, scores):
    kept = boxes[scores > 0.5]
    return kept.long() if kept.shape[0] else kept


def a_mean(_, boxes, scores):
    kept = boxes[scores > 0.5]
    return kept.mean(0) if kept.numel() > 0 else torch.zeros(4)


def only_both(_, boxes, scores):
    empty = [bool(boxes[scores > least].shape[0] == 0) for least in (0.2, 0.5)]
    return boxes + all(empty)


def _noting(model, kept):
    model.sign = 1 if kept.shape[0] else -1
    return kept


def in_an_attribute(model, boxes, scores):
    return _noting(model, boxes[scores > 0.5]), boxes * model.sign


def in_a_list(model, boxes, scores):
    model.log.clear()
    return _logging(model.log, boxes[scores > 0.5]), boxes * model.log[0]


def _logging(log, kept):
    log.append(1 if kept.shape[0] else -1)
    return kept


def _writing(boxes, kept):
    if kept.shape[0] == 0:
        boxes[0] = 0
    return kept


def in_an_argument(_, boxes, scores):
    boxes = boxes.clone()
    return _writing(boxes, boxes[scores > 0.5]), boxes


def _joined(boxes, kept):
    return torch.cat([boxes, kept]) if kept.shape[0] else boxes


def in_shared_memory(_, boxes, scores):
    boxes = boxes.clone()
    _joined(boxes, boxes[scores > 0.5]).add_(1)
    return boxes


def of_another_mask(_, boxes, scores):
    return boxes[scores > 0.2] if (scores > 0.5).any() else boxes[:0]


def skipping_another_filter(_, boxes, scores):
    return (boxes if (scores > 0.2).all() else boxes[scores > 0.5]) * 2


def _marked(kept, mark):
    return kept + mark if kept.shape[0] else kept.new_ones(mark, 4)


def in_a_later_call(_, boxes, scores):
    """Its helper is harmless on the general path, but not on the other."""
    return _marked(boxes[scores > 0.2], 0) if (scores > 0.5).any() else _marked(boxes[scores > 0.2], 1)


def many(_, boxes, scores):
    kept = boxes[scores > 0.5]
    return kept.flip(0)[:4] if kept.shape[0] > 4 else kept


def looping(_, boxes, scores):
    kept = boxes[scores > 0.5]
    while kept.shape[0] > 0:
        kept = kept[kept[:, 0] > kept[0, 0]]
    return kept


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (a_placeholder, r"gives float32 \[1, 4\], and the other float32 \[0, 4\]"),
        pytest.param(another_type, r"gives float32 \[0, 4\], and the other int64 \[0, 4\]", marks=SLOW),
        *[(each, "different results") for each in (only_both, in_an_attribute)],
        *[
            pytest.param(each, "cannot stand for both", marks=SLOW)
            for each in (a_mean, in_a_list, in_an_argument, in_shared_memory, of_another_mask, many)
        ],
        *[
            pytest.param(each, "cannot stand for both", marks=SLOW)
            for each in (skipping_another_filter, in_a_later_call)
        ],
        (looping, "too many combinations"),
    ],
)
def test_a_branch_that_changes_the_result_is_refused(function, reason, tmp_path):
    with pytest.raises(trtconv.Error, match=rf"(?s)branches on .*test_data_branches.py, line \d+.*{reason}"):
        export(Program(function, log=[]), EXAMPLE, tmp_path / "model.onnx", check=False)


@SLOW
def test_an_input_on_which_the_model_raises_is_refused(tmp_path):
    def forward(_, boxes, scores):
        if (kept := boxes[scores > 0.5]).shape[0] == 0:
            raise ValueError("no boxes")
        return kept

    path = tmp_path / "model.onnx"
    export(Program(forward), EXAMPLE, path, {"boxes": [0], "scores": [0]}, ["boxes", "scores"], check=False)
    assert len(ours(path, {"boxes": BOXES, "scores": torch.tensor(SCORES[1])})[0]) == 1
    with pytest.raises(trtconv.Error, match="another branch"):
        ours(path, {"boxes": BOXES, "scores": torch.tensor(SCORES[0])})


@SLOW
def test_a_test_of_an_input_s_size_in_the_other_branch_is_a_limit(tmp_path):
    def forward(_, boxes, scores):
        kept = boxes[scores > 0.5]
        return boxes if kept.shape[0] == 0 and boxes.shape[0] > 100 else kept

    with pytest.warns(UserWarning, match="<= 100"):
        export(Program(forward), EXAMPLE, tmp_path / "model.onnx", ([0], [0]), check=False)
