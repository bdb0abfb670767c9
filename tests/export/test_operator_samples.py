"""PyTorch's operator samples through `export` and the CPU runner. With -s, the whole sweep prints its counts."""

from collections import Counter

import pytest
import torch

from tests.export import judging, operator_samples, own_samples
from tests.export.judging import FINITE_ONLY, REFUSED, RIGHT, WRONG
from trtconv_torch.exporting.decompositions import checked
from trtconv_torch.internals.decomposing import is_operator


def every_trial():
    trials = [trial for name in operator_samples.operators() for trial in operator_samples.trials_of(name)]
    torch.manual_seed(0)
    return [*trials, *own_samples.resizes(), *own_samples.windows(), *own_samples.samplers(), *own_samples.others()]


def groups(trials):
    """A refusal makes its whole model be exported again, and a dynamic axis slows its whole trace."""
    plain = [trial for trial in trials if not trial.axes and " float32 " in trial.name]
    yield plain
    for is_dynamic, size in ((False, 16), (True, 8)):
        others = [
            trial
            for trial in trials
            if bool(trial.axes) == is_dynamic and (is_dynamic or " float32 " not in trial.name)
        ]
        yield from (others[start : start + size] for start in range(0, len(others), size))


def sweep(trials, path):
    verdicts = {}
    for group in groups(trials):
        verdicts |= judging.judge(group, path)
    return {trial.name: verdict for trial, verdict in verdicts.items()}


@pytest.mark.slow
def test_every_sample_is_right_or_refused(tmp_path, monkeypatch):
    reached, vet = set(), checked.refuse_unchecked

    def noting(program):
        vet(program)
        reached.update(str(node.target.overloadpacket) for node in program.graph.nodes if is_operator(node.target))

    monkeypatch.setattr(checked, "refuse_unchecked", noting)
    verdicts = sweep(every_trial(), tmp_path / "model.onnx")
    print(len(operator_samples.operators()), "operators:", Counter(verdict.kind for verdict in verdicts.values()))

    assert not {name: verdict for name, verdict in verdicts.items() if verdict.kind == WRONG}
    reasons = [verdict.reason for verdict in verdicts.values() if verdict.kind == REFUSED]
    assert not [reason for reason in reasons if "layer '" not in reason and "fixes an axis" not in reason]
    working = {name.split()[0] for name, verdict in verdicts.items() if verdict.kind in (RIGHT, FINITE_ONLY)}
    assert not [
        name for name in operator_samples.operators() if name not in working and not operator_samples.REFUSED(name)
    ]
    # These have not been seen to reach a translation. Each is another name of a checked operator.
    passed_over = {"_linalg_det", "_prelu_kernel", "dropout", "lift_fresh_copy"}
    assert not {f"aten.{name}" for name in checked.CHECKED["aten"] - passed_over} - reached
