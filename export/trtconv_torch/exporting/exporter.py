"""`export`."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import onnx_ir as ir
import torch
from torch import nn

from trtconv import limits
from trtconv.errors import Error, quoted
from trtconv.files import PathLike, check_writable
from trtconv.graph import inference, pipeline
from trtconv.graph.precision import measured
from trtconv.limits import Limit, Shapes
from trtconv.onnx_files.model_file import save_model
from trtconv_torch.exporting import (
    capture,
    checking,
    eager,
    failures,
    patching,
    places,
    proofs,
    randomness,
    self_test,
    translation,
)
from trtconv_torch.exporting.example import keep_example
from trtconv_torch.exporting.flat import FlatModel
from trtconv_torch.exporting.follow_example import ExampleValues
from trtconv_torch.exporting.guards import Guard
from trtconv_torch.exporting.originals import Originals
from trtconv_torch.exporting.probes import SizeSpace, equates_axes
from trtconv_torch.exporting.state import carrying, digits, phases, search
from trtconv_torch.internals import tracing

_MOST_LIMITS_SHOWN = 8
_TO_SKIP = "To write the file all the same, use --no-check (check=False)."


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What `export` returns.

    Attributes:
        replaced: By a layer's name, the class or function in it that was replaced. The model itself is "".
        uncompared: By a layer's name, why its replacement could not be compared with the original.
        limits: The conditions on the inputs' sizes that the file records.
        checked: The inputs' shapes at which the file matched the model.
        example: The file that holds the example and the model's outputs, if one was written.
        state: By its path in the model, the input and the output of each state that the file carries.
    """

    replaced: dict[str, str]
    limits: tuple[Limit, ...]
    checked: list[Shapes]
    uncompared: dict[str, str]
    state: dict[str, tuple[str, str]]
    example: Path | None
    _tracer: capture.Tracer = dataclasses.field(repr=False, compare=False)  # For `compile`.


def export(
    model: nn.Module | Callable[..., Any],
    args: Any,
    path: PathLike,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    conv3d: str = "auto",
    follow_example: bool = False,
    check: bool = True,
    example: bool = True,
    state: Mapping[str, Any] | Collection[str] = (),
    numpy_inputs: Collection[str] = (),
    progress: bool = True,
) -> ExportReport:
    """Writes the model, as it is in eval mode, to an ONNX file with our nodes. The model is left unchanged.

    Args:
        model: A module, or a method of one, such as `vae.decode`.
        args: A tuple of example arguments, a single tensor, or a dict of keyword arguments.
        dynamic_shapes: By input, its dynamic axes: {"x": {0: "batch"}}, {"x": [0, 2, 3]}, or what torch.export takes.
        input_names: The default is the names of forward's parameters.
        output_names: The default is the keys of a returned dict, or "output", or "output_0" and so on.
        kwargs: Example keyword arguments.
        conv3d: Which 3D convolutions become plugins: "auto" by a rule from their shapes, "plugin" or "native".
        follow_example: Where Python branches on a tensor's value, take the example's branch instead of refusing.
        check: Whether to hold the file against the model, on the example and at other sizes of the dynamic axes.
        example: Whether to keep the example and the model's outputs beside the file, in `model.example.npz` for
            `model.onnx`. `build` checks its engine with them.
        state: The arguments that are state. A dict gives each the key or index of its next value in the result. A list
            is for those that the model writes to, or returns under their own names. State in the model is found.
        numpy_inputs: Keys in the arguments, such as "can_bus", whose NumPy arrays and numbers become inputs.
        progress: Whether to say where the example was kept.
    """
    check_writable(path)
    settings = pipeline.Settings(conv3d=conv3d)
    args, kwargs = example_call(args, kwargs)
    with torch.inference_mode(False), torch.no_grad(), capture.quiet():
        job = _start(model, args, kwargs, dynamic_shapes, input_names, follow_example, check, state, numpy_inputs)
        graph, guards = job.make_graph(output_names, settings)
    tracer, originals = job._tracer, job._originals
    job.note_ranges(graph)
    found = tuple(guard.limit for guard in guards)
    limits.record(graph, found)
    save_model(graph, path)
    for message in (*dict.fromkeys(originals.warnings), *job.warnings, *_of_limits(guards, tracer.example_shapes)):
        warnings.warn(message, stacklevel=2)
    kept = keep_example(path, graph, job.checker, progress) if example else None
    return ExportReport(originals.replaced, found, job.checked, originals.uncompared, job.state, kept, tracer)


def trace(
    model: nn.Module | Callable[..., Any],
    args: Sequence[Any],
    dynamic_shapes: Any,
    see: Callable[[capture.Trace], capture.Made],
    *,
    kwargs: Mapping[str, Any],
    follow_example: bool,
    check: bool,
    numpy_inputs: Collection[str],
) -> tuple[capture.Tracer, phases.Phases | None, list[capture.Made]]:
    """The start of `export`, up to its first trace of each phase. Gives what `see` makes of each, untranslated."""
    with torch.inference_mode(False), torch.no_grad(), capture.quiet():
        job = _start(model, args, kwargs, dynamic_shapes, None, follow_example, check, (), numpy_inputs)
        return job.look(see)


def _start(
    model: nn.Module | Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    input_names: Sequence[str] | None,
    follow_example: bool,
    check: bool,
    state: Mapping[str, Any] | Collection[str],
    numpy_inputs: Collection[str],
) -> "_Job":
    module, method = _unwrapped(model)
    self_test.prove_hooks()
    held = state if isinstance(state, Mapping) else dict.fromkeys([state] if isinstance(state, str) else state)
    flat, originals = FlatModel(module, args, kwargs, method, held, numpy_inputs), Originals()
    inputs = _names("input", input_names, flat.input_names)
    followed = ExampleValues() if follow_example else None
    tracer = capture.Tracer(flat, inputs, flat.dynamic_axes(dynamic_shapes, inputs), followed, originals.wrap)
    return _Job(tracer, originals, check)


def example_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[Sequence[Any], dict[str, Any]]:
    """The positional and the keyword arguments, in whichever way they were given."""
    if isinstance(args, Mapping):
        return (), {**args, **(kwargs or {})}
    return args if isinstance(args, tuple | list) else (args,), dict(kwargs or {})


def _unwrapped(model: Any) -> tuple[nn.Module, Callable[..., Any] | None]:
    """The module, and its method if one was given."""
    method = model if inspect.ismethod(model) and isinstance(model.__self__, nn.Module) else None
    module: Any = method.__self__ if method else model
    while not method and isinstance(module, (*patching.WRAPPERS, tracing.Compiled)):
        module = tracing.uncompiled(module) if isinstance(module, tracing.Compiled) else module.module
    if not isinstance(module, nn.Module | torch.ScriptMethod | torch.jit.ScriptFunction):
        raise Error(f"the model must be a torch.nn.Module or a method of one, not a {type(model).__name__}.")
    parts = module.named_modules() if isinstance(module, nn.Module) else [("", module)]
    for name, part in parts:
        if isinstance(part, torch.jit.ScriptModule) or not isinstance(part, nn.Module):
            raise Error(
                f"{f'the layer {name!r}' if name else 'the model'} is TorchScript, whose code cannot be traced. "
                "Construct it from its Python class, and give that `load_state_dict(scripted.state_dict())`. Or write "
                "it with `torch.onnx.export(..., dynamo=False)`, and give that file to trtconv."
            )
    return cast(nn.Module, module), method


class _Job:
    def __init__(self, tracer: capture.Tracer, originals: Originals, check: bool) -> None:
        self._tracer, self._model, self._originals, self._check = tracer, tracer.model, originals, check
        self.checker: checking.Checker  # Of the last graph.
        self.warnings: list[str] = []
        self.checked: list[limits.Shapes] = []
        self.state: dict[str, tuple[str, str]] = {}
        self._phases: phases.Phases | None = None

    def make_graph(
        self, output_names: Sequence[str] | None, settings: pipeline.Settings
    ) -> tuple[ir.Model, list[Guard]]:
        """The converted graph and its guards. A trace at other sizes than the example's must hold for the example."""
        failure = self._run_example(self._tracer.followed)
        axes, example = self._tracer.axes, self._tracer.example_shapes
        for enlarge in (True, False):
            traced = carrying.carry(self._tracer, self._phases, lambda tracer: self._capture(tracer, enlarge))  # noqa: B023
            if failure:  # The trace explains most failures better.
                raise failure
            guards = proofs.without_implied([guard for trace in traced.traces for guard in trace.guards()])
            graph, is_last = traced.graph, all(trace.shapes == example for trace in traced.traces)
            if not is_last and not all(guard.limit.holds(example) for guard in guards):
                continue
            self._name_ports(traced, output_names)
            pipeline.make_portable(graph, settings)
            translation.require_valid(graph)
            digits.keep_digits(graph)
            if any(axes):
                inference.at_shapes(graph, {**example, **{x.input: x.shape(example) for x in traced.pairs.values()}})
            frames, wrap = len(self._phases.each) + 2 if self._phases else 1, self._originals.reference
            self.checker = checking.Checker(self._model, graph, self._tracer.followed, wrap, frames)
            self.checker.refuse_seeded_draws()
            difference = self._run_check(guards) if self._check else None
            if not difference:
                return graph, proofs.without_implied(guards)
            if is_last:
                break
        raise Error(
            f"the exported graph differs from the model {difference}. PyTorch's tracer or its translation to ONNX has "
            f"changed a result. Export parts of the model to find the step. {_TO_SKIP}"
        )

    def look(
        self, see: Callable[[capture.Trace], capture.Made]
    ) -> tuple[capture.Tracer, phases.Phases | None, list[capture.Made]]:
        if failure := self._run_example(self._tracer.followed):
            raise failure

        def make(tracer: capture.Tracer) -> capture.Made:
            return tracer.first_made(see, enlarge=True)

        made = carrying.each_phase(self._tracer, self._phases, {}, make) if self._phases else [make(self._tracer)]
        return self._tracer, self._phases, list(made)

    def note_ranges(self, graph: ir.Model) -> None:
        try:
            self.checker.measure()
        except checking.CannotRun as reason:
            self.warnings.append(f"not every tensor's range was measured, so check FP16 with `compare`: {reason}")
        measured.mark_layers(graph, self.checker.peaks)

    def _run_example(self, followed: ExampleValues | None) -> Error | None:
        """Notes the values to follow, finds state, and refuses stand-ins that differ. Gives the model's own failure."""
        model, originals = self._model, self._originals
        with eager.running(model, originals.wrap):
            finder, originals.compare, generators = search.Search(model), self._check, randomness.python_states()
            try:
                outputs = finder.first_call(*([followed] if followed else []))
            except Exception as error:
                failure = Error(
                    f"the model fails on the example inputs: {places.summary(error)}{places.of_error(error)}"
                )
                if originals.errors or followed:
                    raise (*originals.errors, failure)[0] from None
                return failure
            finally:
                originals.compare = False
            if originals.errors:
                raise originals.errors[0]
            has_state = bool(vars(model.held)) or finder.finds_state(outputs)
        if randomness.python_states() != generators:
            randomness.refuse_frozen_draws(self._run_afresh)
        if has_state:
            self._phases = phases.explore(model, originals.wrap, followed is not None, any(self._tracer.axes))
            self._compare_later_frames(len(self._phases.each))
        return None

    def _compare_later_frames(self, count: int) -> None:
        """Some layers run only once there is a state."""
        originals = self._originals
        if self._check and originals.replaced:
            with eager.running(self._model, originals.wrap), mock.patch.object(originals, "compare", True):
                for _ in range(count):
                    eager.run(self._model, self._model.examples)
            if originals.errors:
                raise originals.errors[0]

    def _run_afresh(self) -> list[torch.Tensor]:
        with eager.running(self._model, self._originals.wrap):
            try:
                return eager.run(self._model, self._model.examples)
            except Exception:
                return []

    def _capture(self, tracer: capture.Tracer, enlarge: bool) -> tuple[ir.Model, capture.Trace]:
        try:
            return tracer.capture(enlarge)
        except failures.BranchOnValue as refusal:
            helps = not self._tracer.followed and self._can_follow()
            advice = " Or take the example input's branch for good with --follow-example (follow_example=True)."
            raise Error(f"{refusal}{advice if helps else ''}") from None

    def _can_follow(self) -> bool:
        followed = ExampleValues()
        try:
            self._run_example(followed)
            carrying.carry(
                dataclasses.replace(self._tracer, followed=followed), self._phases, lambda x: x.capture(True)
            )
        except Error:
            return False
        return True

    def _name_ports(self, traced: carrying.Carried, given: Sequence[str] | None) -> None:
        tracer, pairs = self._tracer, traced.pairs.values()
        inputs = [*tracer.names, *(each.input for each in pairs)]
        outputs = [*self._output_names(given), *(each.output for each in pairs)]
        translation.name_ports(traced.graph, inputs, outputs, [*tracer.axes, *({} for _ in pairs)])
        limits.record(traced.graph, traced.limits())
        self.state = {path: (each.input, each.output) for path, each in traced.pairs.items()}

    def _output_names(self, given: Sequence[str] | None) -> list[str]:
        call, inputs = self._model.last_call, dict(zip(self._model.paths, self._tracer.names, strict=True))
        written = [f"{inputs.get(path) or '_'.join(map(str, path))}_out" for path in call.written]
        returned = [f"{name}_out" if name in inputs.values() else name for name in call.returned]
        return [*_names("output", given, returned), *written, *call.flags]

    def _run_check(self, guards: list[Guard]) -> str | None:
        """Says how the graph differs from the model, or adds to the guards what the probes have found."""
        tracer, checker = self._tracer, self.checker
        try:
            if difference := checker.on_example():
                return difference
        except checking.CannotRun as reason:
            raise Error(f"the file cannot be checked against the model: {str(reason)[:800]}\n{_TO_SKIP}") from None
        named = zip(tracer.names, tracer.axes, strict=True)
        labels = {(name, axis): label for name, axes in named for axis, label in axes.items()}
        guards += checker.further_limits(SizeSpace(tracer.example_shapes, labels, guards), guards)
        self.checked = checker.passed
        if checker.unjudged:
            self.warnings.append(
                f"the values of the output {quoted(sorted(checker.unjudged))} were not checked, since near ties or "
                "rounding change them in PyTorch itself."
            )
        return None


def _of_limits(guards: Sequence[Guard], example: Shapes) -> list[str]:
    """A warning, but not for what surprises nobody: inputs of one size, a smallest size that is needed, and no zero."""

    def is_plain(guard: Guard) -> bool:
        least = {(name, axis): example[name][axis] if guard.is_required else 1 for name, axis in guard.limit.axes}
        if guard.is_required and equates_axes(guard.limit) and len(dict(guard.limit.axes)) == 2:
            return True
        return proofs.holds_from(guard, least)

    lines = [
        f"\n{Limit(guard.limit.condition)}{guard.place}" if guard.place.brief() else f"\n{guard.limit}"
        for guard in guards
        if not is_plain(guard)
    ]
    more = len(lines) - _MOST_LIMITS_SHOWN
    warning = (
        "the file is right only within these shape limits on its dynamic axes, and other sizes will be refused:"
        + "".join(lines[:_MOST_LIMITS_SHOWN])
        + (f"\nand {more} more, which `trtconv inspect` lists." if more > 0 else "")
    )
    return [warning] if lines else []


def _names(kind: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or defaults)
    if len(names) != len(defaults):
        raise Error(
            f"{kind}_names has {len(names)} names, but the model has {len(defaults)} {kind} tensors: {defaults}."
        )
    return names
