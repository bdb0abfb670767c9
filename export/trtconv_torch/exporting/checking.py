"""Holds an exported graph against the model: on the example, on other values, and at other sizes."""

import contextlib
import math
from collections.abc import Sequence
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from trtconv.errors import Error, quoted
from trtconv.graph import edit, kinds
from trtconv.graph.lowering import float_sizes
from trtconv.graph.precision.retype import retype
from trtconv.limits import Axis, Limit, Shapes
from trtconv.runtime import rows
from trtconv.runtime.cpu import CpuModel, Watch
from trtconv.signature import format_shape
from trtconv_torch.exporting import differences, eager, places, probes, proofs, randomness
from trtconv_torch.exporting.flat import FlatModel
from trtconv_torch.exporting.follow_example import ExampleValues
from trtconv_torch.exporting.guards import Guard
from trtconv_torch.exporting.measuring import Peaks
from trtconv_torch.exporting.patching import Wrap
from trtconv_torch.exporting.places import Place
from trtconv_torch.exporting.probes import Sizes, SizeSpace

_JITTERED_RUNS = 8
_UNSTABLE = 0.05  # An output that rounding moves by this much is judged by its shape alone.
_LOW_PRECISIONS = {ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}
_WIDENED = (torch.float64, torch.bfloat16)  # These are checked in FP32.
Inputs = dict[str, Tensor]


class CannotRun(Exception):
    """The model or the graph does not run, so nothing is known."""


class Checker:
    """Both sides run on the CPU, where an index out of range is an exception and spoils no CUDA context.

    A model with state is run for so many `frames`, which are made of the inputs.

    Attributes:
        given: The example, by the names of the graph's inputs.
        peaks: How large the graph's tensors were on the example.
        passed: The input shapes at which the graph matched.
        unjudged: The outputs that are too unstable to be judged by their values.
    """

    def __init__(
        self, model: FlatModel, graph: ir.Model, followed: ExampleValues | None, wrap: Wrap, frames: int = 1
    ) -> None:
        self._draws = randomness.Draws() if randomness.draws_numbers(graph) else None
        graph = randomness.with_fixed_draws(graph) if self._draws else graph
        self._model, self._graph, self._followed, self._wrap = model, graph, followed, wrap
        self._examples = {
            value.name or "": example.cpu() for value, example in zip(graph.graph.inputs, model.examples, strict=False)
        }
        self.given = self._examples
        self._example_outputs: list[Tensor] | None = None
        self._frames, self._frames_differ = frames, followed is None
        self._device: str | None = "cpu"
        types = {value.dtype for node in edit.walk(graph) for value in (*edit.inputs_of(node), *node.outputs)}
        self._dtypes = [ours for theirs, ours in _LOW_PRECISIONS.items() if theirs in types]
        self._needs_retyping = bool(types & {ir.DataType.DOUBLE, ir.DataType.BFLOAT16})
        self._runner: CpuModel | None = None
        self._outcomes: dict[tuple[int, ...], bool | None] = {}
        self._changed_read = Place()  # The first line that read another value in the last run than on the example.
        self._measured: Inputs | None = None
        self.peaks = Peaks()
        self.passed: list[Shapes] = []
        self.unjudged: set[str] = set()

    def run_example(self, jitter_seed: int | None = None) -> list[Tensor]:
        """The model's outputs on `last_frame`. With jitter it also draws its own random numbers, as an engine will."""
        outputs = self._run_example()
        if jitter_seed is not None:
            with mock.patch.object(self, "_draws", None):
                outputs = self._run_model(self.given, jitter_seed=jitter_seed)
        return outputs[-(len(outputs) // self._frames) :]

    def refuse_seeded_draws(self) -> None:
        if self._draws:
            with contextlib.suppress(CannotRun):
                self._run_example()
            randomness.refuse_seeded(self._draws)

    def last_frame(self) -> Inputs:
        """The example. For a model with state it is a later frame, with the state that the graph has by then."""
        self._run_example()
        *earlier, last = self._frames_of(self.given)
        return last | (self._run_frames(earlier)[1] if earlier else {})

    def measure(self) -> Inputs:
        """The graph's outputs on the example and on the later frames of a model with state. It fills `peaks`."""
        if self._measured is None:
            self._measured = self._run_frames(self._frames_of(self.given), self.peaks.watch)[0]
        return self._measured

    def _run_example(self) -> list[Tensor]:
        while self._example_outputs is None:
            try:
                self._example_outputs = self._run_model(self.given)
            except CannotRun:
                if self._device and not all(example.is_cpu for example in self._model.examples):
                    self._device = None  # Its code names the GPU.
                elif self._frames > 1 and self._frames_differ:
                    self._frames_differ = False  # The other frames are no inputs for this model.
                else:
                    raise
        return self._example_outputs

    def on_example(self) -> str | None:
        """How the graph differs, if it does. Later probes are made of the values that told most."""
        want = self._run_example()
        self._refuse_lossy_inputs(want)
        if difference := self._difference(self._examples, self.measure(), want):
            return f"on the example: {difference}"
        self.passed.append({name: tuple(example.shape) for name, example in self._examples.items()})
        generator = torch.Generator().manual_seed(0)
        others = {name: probes.varied(example, generator) for name, example in self._examples.items()}
        if self._device and not self._followed and any(others[name] is not x for name, x in self._examples.items()):
            try:
                difference = self._difference(others, self._run_graph(others), self._run_model(others))
            except CannotRun:  # They are no inputs for this model.
                return None
            self._examples = others
        return difference and f"on other values than the example's, which are all alike: {difference}"

    def _frames_of(self, inputs: Inputs) -> list[Inputs]:
        steps = [index * self._frames_differ for index in range(self._frames)]
        return [{name: probes.later(x, step) for name, x in inputs.items()} for step in steps]

    def _refuse_lossy_inputs(self, want: Sequence[Tensor]) -> None:
        doubles = ((name, x) for frame in self._frames_of(self._examples) for name, x in frame.items() if _is_double(x))
        lossy = dict.fromkeys(name for name, x in doubles if not x.float().double().equal(x))
        if lossy and not all(map(differences.agree, self._run_model(self._examples, rounded=True), want)):
            raise Error(
                f"the result depends on the FP64 digits of {quoted(lossy)}, and an engine takes FP32. Do that part of "
                "the arithmetic before the model: pass a difference of times, for example, in place of the times."
            )

    def further_limits(self, space: SizeSpace, guards: Sequence[Guard]) -> list[Guard]:
        """Bounds that keep out the sizes at which the graph proves wrong though the guards hold."""
        found: list[Guard] = []
        for wanted in space.wanted() if self._device else ():
            probe = space.find(wanted, [*guards, *found])
            if probe and self._matches(space, probe) is False:
                found += self._bounds(space, probe, [*guards, *found])
        return found

    def _bounds(self, space: SizeSpace, probe: Sizes, kept: Sequence[Guard]) -> list[Guard]:
        """Blames the axes that fail alone. One that fails only when small gets a lower bound, and others are fixed."""

        def alone(axis: Axis, size: int) -> bool | None:
            point = space.example | {axis: size}
            return self._matches(space, point) if space.allows(kept, point) else None

        place = self._changed_read
        changed = [axis for axis, size in probe.items() if size != space.example[axis]]
        outcomes = {axis: alone(axis, probe[axis]) for axis in changed}
        blamed = [axis for axis in changed if outcomes[axis] is False]
        shapes = space.shapes(probe)
        origin = "it differs from the model at " + ", ".join(
            f"{name}:{format_shape(shapes[name])}" for name in dict(changed)
        )
        like, bounds = Guard(Limit(True, place.brief() or origin), place), []
        for axis in blamed or [axis for axis in changed if outcomes[axis] is None] or changed:
            bad, good = probe[axis], space.example[axis]
            while blamed and bad + 1 < good:
                middle = bad + 1 if bad == 1 else (bad + good) // 2
                bad, good = (bad, middle) if alone(axis, middle) else (middle, good)
            bounds.append(proofs.bound(like, axis, ">=" if bad < good else "==", good))
        return bounds

    def _matches(self, space: SizeSpace, probe: Sizes) -> bool | None:
        """None where the model itself does not run, or the inputs say nothing about the sizes."""
        key = tuple(probe[axis] for axis in space.example)
        if probe != space.example and key not in self._outcomes:
            shapes = space.shapes(probe)
            self._outcomes[key] = self._try(shapes)
            self.passed += [{name: tuple(shape) for name, shape in shapes.items()}] if self._outcomes[key] else []
        return self._outcomes.get(key, True)

    def _try(self, shapes: Shapes) -> bool | None:
        vary = self._followed is None  # Then a followed value changes only if the sizes change it.
        inputs = {name: probes.resized(example, shapes[name], vary) for name, example in self._examples.items()}
        read = ExampleValues()
        try:
            want = self._run_model(inputs, *([read] if self._followed else []))
        except CannotRun:
            return None
        self._changed_read = self._followed.first_change(read) if self._followed else Place()
        loses_values = any(inputs[name].numel() < example.numel() for name, example in self._examples.items())
        if self._followed and loses_values and read.numbers() != self._followed.numbers():
            return None
        try:
            return self._difference(inputs, self._run_graph(inputs), want) is None
        except CannotRun:  # A capacity is not a limit of shapes.
            return None if rows.has_counts(value.name or "" for value in self._graph.graph.outputs) else False

    def _run_model(
        self, inputs: Inputs, *modes: object, jitter_seed: int | None = None, rounded: bool = False
    ) -> list[Tensor]:
        """The outputs of all frames. The `modes` see the first, and `rounded` takes FP64 inputs through FP32."""
        model, outputs, draws = self._model, list[Tensor](), [self._draws] if self._draws else []
        try:
            with eager.running(model, self._wrap, self._device), mock.patch.object(model, "gives_numpy", True):
                model.fit_state(list(inputs.values()))
                for frame in self._frames_of(inputs):
                    given = [x.float().double() if rounded and _is_double(x) else x for x in frame.values()]
                    tensors = [x.to(self._device or like.device) for x, like in zip(given, model.examples, strict=True)]
                    outputs += eager.run(model, tensors, *draws, *(() if outputs else modes), jitter_seed=jitter_seed)
            return outputs
        except Exception as error:
            raise CannotRun(f"the model does not run: {places.summary(error)}{places.of_error(error)}") from None

    def _run_graph(self, inputs: Inputs) -> Inputs:
        return self._run_frames(self._frames_of(inputs))[0]

    def _run_frames(self, frames: Sequence[Inputs], watch: Watch | None = None) -> tuple[Inputs, Inputs]:
        """The graph's outputs on all frames, and its state after them."""
        outputs: Inputs = {}
        try:
            if self._needs_retyping:
                runner = CpuModel(_in_fp32(self._graph, {name: x.shape for name, x in frames[0].items()}), watch)
            elif watch:
                runner = CpuModel(self._graph, watch)
            else:
                runner = self._runner = self._runner or CpuModel(self._graph)
            sequence = runner.sequence()
            for number, frame in enumerate(frames, 1):
                arrays = {name: (x.float() if x.dtype in _WIDENED else x).numpy() for name, x in frame.items()}
                start = f"frame {number} of " if self._frames > 1 else ""
                outputs |= {start + name: torch.from_numpy(np.array(x)) for name, x in sequence(arrays).items()}
            return outputs, {name: torch.from_numpy(array) for name, array in (sequence._state or {}).items()}
        except (Error, TypeError) as error:  # NumPy lacks some of PyTorch's types.
            raise CannotRun(str(error)) from None

    def _difference(self, inputs: Inputs, got: Inputs, want: Sequence[Tensor]) -> str | None:
        """An error counts if it is also far beyond what rounding and ties do to the model itself."""
        got = {name: tensor for name, tensor in got.items() if not rows.has_counts([name])}
        if len(want) != len(got):
            return f"the model has {len(want)} outputs"
        jittered: list[list[Tensor]] = []
        tolerance = differences.tolerance(self._dtypes)
        for index, ((name, ours), theirs) in enumerate(zip(got.items(), want, strict=True)):
            errors = differences.errors(ours, theirs, self._dtypes)
            noise = torch.zeros_like(errors)
            for seed in range(_JITTERED_RUNS + 1):
                unexplained = errors.where((errors > tolerance) & (errors > 10 * noise), 0)
                if not unexplained.any():
                    break
                if seed == _JITTERED_RUNS:
                    worst = 0 if unexplained[0] else int(unexplained.argmax())
                    return f"in '{name}', {differences.describe(float(errors[worst]), ours, theirs, worst)}"
                if not jittered:
                    self._refuse_unrepeatable(inputs, want)
                if seed == len(jittered):
                    jittered.append(self._run_model(inputs, jitter_seed=seed))
                noise = noise.maximum(differences.errors(jittered[seed][index], theirs, self._dtypes))
            if min(errors[0], noise[0]) > _UNSTABLE or math.isinf(errors[0]):
                self.unjudged.add(name)
        return None

    def _refuse_unrepeatable(self, inputs: Inputs, want: Sequence[Tensor]) -> None:
        if self._device and not self._followed and not all(map(differences.agree, self._run_model(inputs), want)):
            raise Error(
                "the model gives another result each time it gets the same inputs, and the file would not. It may read "
                "a clock, a random generator other than PyTorch's, or uninitialised memory. Pass such values in."
            )


def _is_double(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float64


def _in_fp32(graph: ir.Model, shapes: Shapes) -> ir.Model:
    """A copy in the types of an FP32 engine for these shapes."""
    copy = graph.clone()
    float_sizes.remove_fp64_sizes(copy, {name: (tuple(shape),) * 3 for name, shape in shapes.items()})
    for value in (*copy.graph.inputs, *copy.graph.outputs):
        if value.dtype == ir.DataType.BFLOAT16:
            value.dtype = kinds.FLOAT
    retype(copy, kinds.FLOAT, ())
    return copy
