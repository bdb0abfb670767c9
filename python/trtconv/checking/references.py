"""What a new engine is run on, and what it is held against."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtconv import converter, limits, state
from trtconv.checking import example_file
from trtconv.comparison.cases import Arrays, Case, Cases
from trtconv.errors import Error, located
from trtconv.files import PathLike
from trtconv.graph import nodes
from trtconv.inputs import Sources, as_options, read_items
from trtconv.profiles import nearest_profile, require_profile, spanning
from trtconv.runtime.cpu import CpuModel
from trtconv.runtime.unrolling import with_first_state
from trtconv.signature import Profile, specs_of


@dataclass
class References:
    """
    Attributes:
        source: Whose outputs the cases expect. None leaves that to ONNX Runtime, if it can run the model.
        noise: By output, what rounding does to the expected one. It is known only for the example.
        options: How `trtconv compare` gets these inputs.
    """

    model: ir.Model
    cases: Sequence[Case]
    title: str
    source: str | None
    options: Sequence[str]
    noise: Mapping[str, float] = field(default_factory=dict)
    _cpu: CpuModel | None = None

    def start(self) -> None:
        """Building never imports PyTorch, so ONNX Runtime gets our nodes as standard ones, where there are such."""
        if self.source is None:
            try:
                standard = self.model.clone()
                if any(nodes.our_nodes(standard)):
                    converter.make_standard(standard)
                if not any(nodes.our_nodes(standard)):
                    self._cpu, self.source = CpuModel(standard), "ONNX Runtime"
            except Error:
                return

    def expected(self, case: Case) -> Arrays:
        try:
            return self._cpu(case.inputs) if self._cpu else case.expected
        except Error:
            return {}


def of_example(path: PathLike, model: ir.Model, profiles: Sequence[Mapping[str, Profile]]) -> References:
    """The Error says why the example cannot be used."""
    example = example_file.find(path)
    try:
        case = Cases(model, example.path, example.path, extras="refused")[0]
    except Error:
        raise Error(f"{example.path} is damaged") from None
    shapes = {name: array.shape for name, array in case.inputs.items()}
    for name, spec in specs_of(model.graph.inputs).items():
        try:
            replace(spec, profile=spanning(profiles).get(name)).check_shape(shapes[name])
        except Error:
            raise Error(f"the example's '{name}' is outside the engine's profile") from None
    if nearest_profile(profiles, shapes) is None:
        raise Error("the example is in none of the engine's profiles")
    options = ["--inputs", str(example.path), "--expected", str(example.path)]
    noise = {name: example.noise.get(name, math.inf) for name in case.expected}
    return References(model, [case], "the example", "PyTorch", options, noise)


def of_inputs(
    inputs: Sources, expected: Sources | None, model: ir.Model, profiles: Sequence[Mapping[str, Profile]]
) -> References:
    """A mistake in them is an Error now, before a build that may take minutes."""
    specs, frames = specs_of(model.graph.inputs), inputs
    if states := state.find(specs, specs_of(model.graph.outputs), limits.of_model(model)):
        frames = (with_first_state(item, specs, states) for item in read_items(inputs, list(specs), others=False))
    cases = Cases(model, frames, expected, extras="ignored")
    for case in cases:
        with located(case.name):
            shapes = {name: array.shape for name, array in case.inputs.items()}
            for name, profile in spanning(profiles).items():
                replace(specs[name], profile=profile).check_shape(shapes[name])
            require_profile(profiles, shapes)
            limits.check(limits.of_model(model), shapes)
    title = case.name if len(cases) == 1 else f"{len(cases)} inputs"
    options = as_options(inputs) + ([] if expected is None else as_options(expected, "--expected"))
    return References(model, cases, title, None if expected is None else "the expected outputs", options)
