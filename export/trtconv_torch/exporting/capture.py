"""Traces a model into an ONNX graph, with the guards on which that graph rests."""

import contextlib
import io
import itertools
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir
import sympy
import torch

from trtconv.errors import Error
from trtconv.limits import Shapes
from trtconv_torch.exporting import (
    aliasing,
    assertions,
    branches,
    data_sizes,
    eager,
    failures,
    known_values,
    patching,
    places,
    plain_types,
    proofs,
    rotation,
    short_cuts,
    size_arithmetic,
    size_text,
    translation,
)
from trtconv_torch.exporting.batch_sizes import LastFrames
from trtconv_torch.exporting.data_branches import DataBranches
from trtconv_torch.exporting.data_lengths import DataLengths
from trtconv_torch.exporting.flat import Axes, FlatModel
from trtconv_torch.exporting.follow_example import ExampleValues
from trtconv_torch.exporting.group_counts import GroupCounts
from trtconv_torch.exporting.guards import Diverged, Guard, Origin, Recorder, guards_of
from trtconv_torch.exporting.mask_tests import MaskTests
from trtconv_torch.exporting.masked_assignment import MaskedAssignment
from trtconv_torch.exporting.probes import resized
from trtconv_torch.exporting.rewrites import Rewrites
from trtconv_torch.exporting.symbolic_builtins import Restart, SymbolicBuiltins
from trtconv_torch.internals import tracing
from trtconv_torch.internals.hooks import Hook, hooked

# Other branches are traced until they have cost so many operators, and so many times the model's own.
_LEAST_BUDGET, _BUDGET_IN_TRACES = 1000, 3
_START_OF_A_TRACE = 50  # Its cost in operators.
Made = TypeVar("Made")


@dataclass
class Trace:
    program: torch.export.ExportedProgram
    recorder: Recorder
    conditions: dict[sympy.Basic, Origin]
    outputs: Any  # Their names, which are not part of the program.
    shapes: Shapes  # Of the inputs that were traced.
    data_branches: list[Any]  # The instructions that have branched on the data.

    def guards(self) -> list[Guard]:
        names, assumptions = list(self.shapes), tracing.Assumptions.of_program(self.program)
        axes = {symbol: (names[index], axis) for symbol, (index, axis) in assumptions.axes().items()}
        return guards_of(self.conditions, axes, {(name, axis): self.shapes[name][axis] for name, axis in axes.values()})

    def limiting_decisions(self) -> list[sympy.Basic]:
        """Those of Python code that keep out some positive size."""
        kept = (
            proofs.without_implied(self.guards()) if any(each.is_decision for each in self.conditions.values()) else []
        )
        sources = {guard.source for guard in kept if not proofs.holds_from(guard, dict.fromkeys(guard.limit.axes, 1))}
        return [each for each, origin in self.conditions.items() if origin.is_decision and each in sources]


@dataclass
class Tracer:
    model: FlatModel
    names: Sequence[str]
    axes: Sequence[Axes]
    followed: ExampleValues | None
    wrap: patching.Wrap
    traced: list[Shapes] = field(default_factory=list)  # For each trace that it has given, the inputs' shapes.
    _lengths: DataLengths = field(default_factory=DataLengths)
    _frames: LastFrames = field(default_factory=LastFrames)

    @property
    def example_shapes(self) -> Shapes:
        return {name: tuple(example.shape) for name, example in zip(self.names, self.model.examples, strict=True)}

    def capture(self, enlarge: bool) -> tuple[ir.Model, Trace]:
        return self.first_made(self._translate, enlarge)

    def first_made(self, make: Callable[[Trace], Made], enlarge: bool) -> Made:
        """Tries the most general trace first.

        Args:
            enlarge: Traces a dynamic axis of size 1 at size 2. At 1, PyTorch's short cuts would fix it.
        """
        given = self.example_shapes
        shapes = {
            name: tuple(2 if size == 1 and axis in axes and enlarge else size for axis, size in enumerate(given[name]))
            for name, axes in zip(self.names, self.axes, strict=True)
        }
        builtins = SymbolicBuiltins()
        try:
            return make(self.trace(shapes, builtins))
        except failures.Retry as retry:
            failure = retry
        if failure.in_operator:  # PyTorch could not decide something without looking at the sizes.
            with contextlib.suppress(failures.Retry):
                return make(self.trace(shapes, builtins, look_at_sizes=True))
        if shapes != given or builtins.replaced:
            try:
                return make(self.trace(given, SymbolicBuiltins(enabled=False)))
            except failures.Retry as retry:
                failure = retry
        raise Error(str(failure))

    def trace(
        self, shapes: Shapes | None = None, builtins: SymbolicBuiltins | None = None, look_at_sizes: bool = False
    ) -> Trace:
        def again(recorder: Recorder) -> Trace:
            return self._trace(shapes or self.example_shapes, watcher, look_at_sizes, recorder, on_data)

        watcher, on_data = builtins or SymbolicBuiltins(), DataBranches(self.model)
        while True:
            recorder = Recorder()
            try:
                with self._explaining(recorder):
                    first, flagged, proving = again(recorder), set(on_data.flagged), Recorder()
                    on_data.prove(lambda: again(proving))  # noqa: B023
                if on_data.flagged == flagged:
                    result = _without_harmless_decisions(first, again)
                    result.conditions = proving.origins | result.conditions
                    vars(self.model.last_call).update(result.outputs)
                    self.traced.append(result.shapes)
                    return result
            except Restart:
                continue
            except (Error, failures.Retry):
                if not self._frames.are_read or self._frames.are_noted:
                    raise
                self._note_frames()

    def _note_frames(self) -> None:
        """Python may have needed a batch size that the model reads from its voxels."""
        self._frames.are_noted = True
        with contextlib.suppress(Exception), eager.running(self.model, self.wrap):
            eager.run(self.model, self.model.examples, self._frames)

    def _trace(
        self, shapes: Shapes, builtins: SymbolicBuiltins, look_at_sizes: bool, recorder: Recorder, on_data: DataBranches
    ) -> Trace:
        model = self.model
        inputs = tuple(resized(x, shapes[name]).clone() for name, x in zip(self.names, model.examples, strict=True))
        dynamic = tuple(dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in self.axes)
        with contextlib.ExitStack() as stack:
            for context in (
                patching.exportable(model, self.wrap, is_trace=True),
                self._on_sizes(),
                recorder.tracing(),
                places.in_every_function(),
                assertions.passing(),
                hooked({Hook.TENSOR_COPY: lambda _, tensor, memo: tensor.clone()}),
                data_sizes.flagging(model),
                short_cuts.passing_tensors(),
                known_values.showing_tolist(),
                rotation.by_any_angle(),
                size_text.following(recorder),
                builtins.watching() if any(self.axes) else contextlib.nullcontext(),
                self._lengths.watching(),
                plain_types.as_in_a_real_run(model.model),
            ):
                stack.enter_context(context)
            known = known_values.KnownValues(model.model, self.followed, self._frames)
            looking = tracing.looking_at_sizes(look_at_sizes)
            model.modes = (
                failures.locating(),
                on_data.following(),
                looking,
                MaskTests(),
                GroupCounts(),
                MaskedAssignment(),
                Rewrites(),
                known,
            )
            stack.callback(setattr, model, "modes", ())
            program = torch.export.export(
                model, inputs, dynamic_shapes=(dynamic,) if any(self.axes) else None, strict=False
            )
        for refusal in recorder.refusals:  # The model has caught it, and gone another way than it does on real tensors.
            if any(places.is_users(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(refusal.__traceback__)):
                raise refusal
        outputs = dict(vars(model.last_call))
        conditions = recorder.conditions(program) | (aliasing.conditions(program) if any(self.axes) else {})
        return Trace(program, recorder, conditions, outputs, shapes, on_data.sites())

    def _translate(self, trace: Trace) -> tuple[ir.Model, Trace]:
        with self._explaining(trace.recorder), patching.lock, self._on_sizes(), trace.recorder.translating():
            graph = translation.to_onnx(trace.program, size_arithmetic.TRANSLATIONS)
            size_arithmetic.shorten_divisions(graph)
        trace.conditions = trace.recorder.conditions(trace.program) | trace.conditions
        return graph, trace

    @contextlib.contextmanager
    def _on_sizes(self) -> Iterator[None]:
        with size_arithmetic.as_in_python(), tracing.dynamic_sizes(any(self.axes)):
            yield

    @contextlib.contextmanager
    def _explaining(self, recorder: Recorder) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise failures.explained(error, recorder.fixing(), self.names, any(self.axes)) from None


def _without_harmless_decisions(first: Trace, trace: Callable[[Recorder], Trace]) -> Trace:
    """Drops each decision of Python code whose other branch gives the same graph, whatever those dropped before say.

    The result is a trace that has assumed none of them, with the other conditions of all the traces.
    """
    result, free, tried = first, list[sympy.Basic](), set[sympy.Basic]()
    budget = _LEAST_BUDGET + _BUDGET_IN_TRACES * len(first.recorder.operators)
    limiting = first.limiting_decisions()
    while untried := [each for each in limiting if each not in tried]:
        tried.add(decision := untried[0])
        others: list[Trace] = []
        for answers in itertools.product((True, False), repeat=len(free)):
            if budget <= 0:
                return result
            recorder = Recorder({decision: False, **dict(zip(free, answers, strict=True))}, first.recorder.operators)
            try:
                others.append(trace(recorder))
            except (Exception, Diverged) as error:
                at_once = recorder.answered_at == len(recorder.operators) and not recorder.refusals
                result.conditions[decision].is_required = at_once and not others and isinstance(error, Exception)
                break
            finally:
                budget -= _START_OF_A_TRACE + len(recorder.operators)
            is_alike = (others[-1].outputs, others[-1].data_branches) == (first.outputs, first.data_branches)
            if not is_alike or not branches.same_programs(first.program, others[-1].program):
                break
        else:
            free.append(decision)
            del result.conditions[decision]
            conditions = {each: origin for other in (*others, result) for each, origin in other.conditions.items()}
            result, result.conditions = others[-1], conditions
            limiting = result.limiting_decisions()
    return result


@contextlib.contextmanager
def quiet() -> Iterator[Any]:
    """PyTorch prints whole graphs on a failure, and warns of its own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
