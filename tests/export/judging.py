"""Exports many small functions as one model, without export's own check, and holds each against PyTorch."""

import contextlib
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import trtconv
import trtconv_torch
from trtconv.onnx_files.model_file import load_model
from trtconv.runtime.cpu import CpuModel

RIGHT, LIMITED, REFUSED, NO_KERNEL, WRONG = "right", "limited", "refused", "no kernel", "wrong"
FINITE_ONLY = "finite only"  # Running it on a NaN or an infinity is refused.
BATCH = 40
_NO_KERNEL = re.compile("NOT_IMPLEMENTED|data type is not supported")  # ONNX Runtime lacks the node in that type.


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@dataclass(eq=False)
class Trial:
    """`function(*example)` is exported, and the file is run on the example and on each of `feeds`."""

    name: str
    function: Callable
    example: tuple
    feeds: dict = field(default_factory=dict)  # By a label.
    axes: list | None = None  # For each tensor, the names of its dynamic axes by their number.
    elementwise: bool = True  # Else an error counts against the largest element, since sums cancel.

    def outputs(self, *tensors):
        results = [each for each in pytree.tree_leaves(self.function(*tensors)) if each is not None]
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]

    def expected(self, tensors):
        with torch.no_grad(), quietly(), sdpa_kernel(SDPBackend.MATH):  # Its definition. The fused kernels drop NaN.
            return [each.resolve_neg().numpy() for each in self.outputs(*(each.clone() for each in tensors))]


@dataclass
class Verdict:
    kind: str
    reason: str = ""
    missed: tuple = ()  # The labels of the feeds that came out wrong.


class _Part(nn.Module):
    def __init__(self, trial):
        super().__init__()
        self.forward = trial.outputs


class _Together(nn.Module):
    def __init__(self, trials):
        super().__init__()
        for number, trial in enumerate(trials):
            self.add_module(f"trial{number}", _Part(trial))

    def forward(self, *groups):
        return [part(*group) for part, group in zip(self.children(), groups, strict=False)]


def export(trials, path):
    """Gives the report, and each trial's names of inputs and of outputs."""
    inputs = [[f"x{number}_{k}" for k in range(len(trial.example))] for number, trial in enumerate(trials)]
    outputs = [[f"y{number}_{k}" for k in range(len(t.expected(t.example)))] for number, t in enumerate(trials)]
    dynamic = {
        name: {axis: f"n{number}_{label}" for axis, label in axes.items()}
        for number, trial in enumerate(trials)
        for name, axes in zip(inputs[number], trial.axes or (), strict=False)
        if axes
    }
    groups = (
        *([each.clone() for each in trial.example] for trial in trials),
        torch.zeros(1),
    )  # A model needs an input.
    names = [*pytree.tree_leaves(inputs), "unused"], pytree.tree_leaves(outputs)
    with quietly():
        report = trtconv_torch.export(
            _Together(trials), groups, path, dynamic or None, *names, check=False, example=False
        )
    return report, inputs, outputs


def judge(trials, path):
    """The verdict on each trial."""
    verdicts = {}
    for start in range(0, len(trials), BATCH):
        verdicts |= _judge_together(trials[start : start + BATCH], path)
    return verdicts


def _judge_together(trials, path):
    try:
        report, inputs, outputs = export(trials, path)
    except Exception as error:
        blamed = re.search(r"layer 'trial(\d+)", str(error)) if isinstance(error, trtconv.Error) else None
        if not blamed and len(trials) > 1:
            return judge(trials[: len(trials) // 2], path) | judge(trials[len(trials) // 2 :], path)
        culprit = trials[int(blamed[1]) if blamed else 0]
        alike = [each for each in trials if each is not culprit and each.name.split()[0] == culprit.name.split()[0]]
        others = [each for each in trials if each is not culprit and each not in alike]
        verdict = Verdict(REFUSED if isinstance(error, trtconv.Error) else WRONG, f"{type(error).__name__}: {error}")
        return {culprit: verdict} | judge(alike, path) | judge(others, path)
    whole = onnx.utils.Extractor(ir.to_proto(load_model(path)))  # Loading takes out the nodes of the limits.
    return {
        trial: _judge_file(trial, whole.extract_model(reads, writes), reads, report.limits)
        for trial, reads, writes in zip(trials, inputs, outputs, strict=True)
    }


def _judge_file(trial, proto, names, limits):
    limits = [limit for limit in limits if {name for name, _ in limit.axes} <= set(names)]
    misses, broken, kind = {}, [], RIGHT
    try:
        if all(not node.domain for node in proto.graph.node):
            onnx.checker.check_model(proto, full_check=True)
        proto.producer_name = "trtconv"  # The extractor has put its own.
        run = CpuModel(ir.from_proto(proto))
    except Exception as error:
        return Verdict(NO_KERNEL if _NO_KERNEL.search(str(error)) else WRONG, str(error), ("file",))
    for label, tensors in {"example": trial.example, **trial.feeds}.items():
        arrays = {name: each.numpy() for name, each in zip(names, tensors, strict=True)}
        if refusing := [limit for limit in limits if not limit.holds({k: x.shape for k, x in arrays.items()})]:
            broken += refusing
            continue
        try:
            for got, want in zip(run(arrays).values(), trial.expected(tensors), strict=True):
                _compare(got, want, trial.elementwise)
        except (AssertionError, trtconv.Error) as error:
            if _NO_KERNEL.search(str(error)):
                return Verdict(NO_KERNEL, str(error))
            if "is given a NaN or an infinity" in str(error) and not all(x.isfinite().all() for x in tensors):
                kind = FINITE_ONLY
            else:
                misses[label] = f"{label}: {error}"
    if misses:
        return Verdict(WRONG, next(iter(misses.values())), tuple(misses))
    return Verdict(LIMITED, str(broken[0])) if broken else Verdict(kind)


def _compare(got, want, elementwise):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
    close = got == want
    if want.dtype.kind == "f":
        tolerance = 1e-2 if want.dtype == np.float16 else 1e-4
        floor = tolerance**0.5 if elementwise else np.max(np.abs(want), where=np.isfinite(want), initial=1)
        with np.errstate(all="ignore"):
            close = np.isclose(got, want, tolerance, tolerance * floor, equal_nan=True)
        if not elementwise:  # Whether a sum with an infinity in it is NaN depends on the order of its steps.
            close |= ~np.isfinite(got) & np.isnan(want)
    assert close.all(), f"{got[~close][:4]} for {want[~close][:4]}, in {(~close).sum()} of {close.size} elements"


def accepted(trial, feeds):
    """The feeds that PyTorch itself takes."""
    kept = {}
    for label, tensors in feeds.items():
        with contextlib.suppress(Exception):
            trial.expected(tensors)
            kept[label] = tensors
    return kept
