"""Holds a lower precision against FP32, and against the outputs that the user expects."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from trtconv.arrays import Array
from trtconv.comparison.candidate import Candidate
from trtconv.comparison.cases import Arrays, Case
from trtconv.comparison.decisions import Decisions, name_of
from trtconv.comparison.differences import difference, share_differing
from trtconv.comparison.probes import Probe, held_names
from trtconv.comparison.report import UNMEASURED, Check, Flips, Score, Verdict
from trtconv.comparison.runners import Runner
from trtconv.errors import Error
from trtconv.graph import edit
from trtconv.importing import describe_failure
from trtconv.signature import COUNT_SUFFIX, OVERFLOW_SUFFIX

# From the outputs and the inputs, each a list with a dict for each case, to a score of which more is better.
Metric = Callable[[list[Arrays], list[dict[str, Any]]], float]
Pair = tuple[Case, Array, Array]  # What was found for a case, and its reference.
# The relative error of fewer elements than this says little: they may all happen to lie near zero.
_FEWEST_ELEMENTS = 256


class Judge:
    """Runs FP32 once, and then each candidate that it is asked about."""

    def __init__(
        self, runner: Runner, model: ir.Model, cases: Sequence[Case], tolerance: float, metric: Metric | None
    ) -> None:
        self._runner, self._cases = runner, cases
        self._tolerance, self._metric = tolerance, metric
        self._decisions = decisions = Decisions(model)
        self._feeds = [case.inputs for case in cases]
        self._reference = runner.run(model, "fp32", (), self._feeds, timed=True)
        self._reference_score = self._score(self._reference.outputs)

        outputs = [value for value in model.graph.outputs if not name_of(value).endswith(OVERFLOW_SUFFIX)]
        self._outputs = {name_of(value): value for value in outputs if not name_of(value).endswith(COUNT_SUFFIX)}
        self._held = [*decisions.masks, *decisions.selections]
        self._choices = held_names(self._held)
        # For each tensor that is judged with the decisions held: its kind of check, and the decisions that read it.
        self._inner: dict[str, tuple[str, Any]] = {
            name_of(value): ("before_decision", readers)
            for value, readers in decisions.before_decisions.items()
            if value in decisions.decided or not value.is_graph_output()
        } | {
            name_of(value): ("decisions_held", [])
            for value in outputs
            if value in decisions.decided and decisions.holds_floats(value)
        }
        self._inner = {name: entry for name, entry in self._inner.items() if name not in self._choices}
        self._exact_probe = Probe(model)
        self._exact_probe.show([*self._inner, *self._choices], counted=True)
        self._exact = self._exact_probe.run(runner, "fp32", (), self._feeds) if self._held else []
        self.notes = [
            f"'{node.name}' makes a selection inside a condition or a loop, so the layers in it {UNMEASURED}."
            for node in decisions.selections
            if edit.is_op(node, "If", "Loop", "Scan")
        ]

    def assess(self, candidate: Candidate) -> Verdict:
        model = candidate.model()
        found = self._runner.run(model, candidate.precision, candidate.keep_fp32, self._feeds, timed=True)
        checks = self._check_outputs(found.outputs)
        masks: list[Flips] = []
        if self._exact:
            inner, masks = self._check_decisions(candidate, model)
            checks += inner
        judged = [check for check in checks if check.passed is not None]
        error = max((check.difference.relative_error for check in judged), default=0.0)
        passed, score = all(check.passed for check in judged), None
        if self._metric:
            score = Score(_title(self._metric), self._reference_score, self._score(found.outputs))
            passed = score.fp16 >= score.fp32 - self._tolerance * abs(score.fp32)
            passed = passed and all(check.passed for check in judged if check.kind == "expected_fp32")
        return Verdict(passed, error, checks, masks, score, self._reference.milliseconds, found.milliseconds)

    def _check_outputs(self, found: list[Arrays]) -> list[Check]:
        checks = []
        for name, value in self._outputs.items():
            steady = value not in self._decisions.decided
            runs = list(zip(self._cases, found, self._reference.outputs, strict=True))
            given = [run for run in runs if name in run[0].expected]
            kinds = {
                "output": [(case, half[name], full[name]) for case, half, full in runs],
                "expected_fp32": [(case, full[name], case.expected[name]) for case, _, full in given],
                "expected_fp16": [(case, half[name], case.expected[name]) for case, half, _ in given],
            }
            scores = value not in self._decisions.selected
            checks += [self._check(name, kind, pairs, steady, scores) for kind, pairs in kinds.items() if pairs]
        return checks

    def _check(self, name: str, kind: str, pairs: list[Pair], steady: bool = True, scores: bool = False) -> Check:
        checks = []
        for case, got, want in pairs:
            found = difference(got, want, scores)
            passed: bool | None = False if found.adds_non_finite else None
            if steady:
                passed = found.relative_error <= self._tolerance if got.dtype.kind == "f" else not found.differing
                passed = passed and got.shape == want.shape
            elif kind == "expected_fp32":  # Between two FP32 runs, only the rare near tie is decided otherwise.
                near = got.dtype.kind == "f" and found.relative_error <= self._tolerance
                few = share_differing(got, want, self._tolerance) <= self._tolerance
                passed = (near or few) and not found.adds_non_finite
            checks.append(Check(name, kind, case.name, passed, found))
        return max(checks, key=lambda check: (check.passed is False, check.difference.relative_error))

    def _check_decisions(self, candidate: Candidate, model: ir.Model) -> tuple[list[Check], list[Flips]]:
        """Runs the model with each mask and selection held to what FP32 decided."""
        probe = Probe(model)
        feeds = [feed | held for feed, held in zip(self._feeds, probe.hold(self._held, self._exact), strict=True)]
        probe.show([*self._inner, *self._choices])
        found = probe.run(self._runner, candidate.precision, candidate.layers_in_fp32(model), feeds)

        def pairs(name: str) -> list[Pair]:
            rows = self._exact_probe.real_rows
            return [
                (case, rows(name, half[name], exact), rows(name, exact[name], exact))
                for case, half, exact in zip(self._cases, found, self._exact, strict=True)
            ]

        flips = {}
        for node in self._held:
            each = [difference(got, want) for name in held_names([node]) for _, got, want in pairs(name)]
            flips[node] = Flips(name_of(node), sum(one.differing for one in each), sum(one.elements for one in each))
        checks = []
        for name, (kind, readers) in self._inner.items():
            check = self._check(name, kind, pairs(name))
            tiny = kind == "before_decision" and check.difference.elements < _FEWEST_ELEMENTS
            harmless = not check.difference.adds_non_finite and not any(flips[node].flipped for node in readers)
            checks.append(dataclasses.replace(check, passed=None) if tiny and harmless and not check.passed else check)
        return checks, [flips[node] for node in self._decisions.masks]

    def _score(self, outputs: list[Arrays]) -> float:
        if self._metric is None:
            return math.nan
        copies = [{name: array.copy() for name, array in arrays.items()} for arrays in outputs]
        inputs = [{name: array.copy() for name, array in case.inputs.items()} | case.extras for case in self._cases]
        try:
            score = float(self._metric(copies, inputs))
        except Exception as error:
            raise Error(
                f"the metric {_title(self._metric)} failed: {describe_failure(error)}\n"
                "It is called with a list of outputs and a list of inputs, and must return one number."
            ) from None
        if outputs is self._reference.outputs and not math.isfinite(score):
            raise Error(f"the metric {_title(self._metric)} is {score} in FP32, so it cannot judge another precision.")
        return score


def _title(metric: Metric) -> str:
    return str(getattr(metric, "__name__", type(metric).__name__))
