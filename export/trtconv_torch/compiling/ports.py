"""What a compiled module knows of its engine before it loads it, and so what the cache keeps beside a trace."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import onnx_ir as ir

from trtconv import state
from trtconv.checking.mismatch import kinds_of
from trtconv.errors import Error
from trtconv.profiles import format_ranges, nearest_profile
from trtconv.signature import Profile, Sizes, format_shape, specs_of


@dataclass(frozen=True)
class Ports:
    """Those of the model's own arguments and results, in their order.

    Attributes:
        inputs: Each one's shape, with -1 on dynamic axes.
        outputs: The name of each one's `Kind`.
    """

    inputs: Mapping[str, Sequence[int]]
    outputs: Mapping[str, str]
    profiles: Sequence[Mapping[str, Profile]]

    @classmethod
    def of(cls, graph: ir.Model, profiles: Sequence[Mapping[str, Profile]], results: int) -> "Ports":
        inputs, kinds = specs_of(graph.graph.inputs), kinds_of(graph)
        carried = state.pairs(inputs, kinds)
        return cls(
            {name: spec.shape or () for name, spec in inputs.items() if name not in carried},
            {name: kind.name for name, kind in list(kinds.items())[:results]},
            [{name: three for name, three in each.items() if name not in carried} for each in profiles],
        )

    def with_engine(self, name: str) -> bytes:
        """A record for the cache, with the name of the engine's entry."""
        return json.dumps([asdict(self), name]).encode()

    @classmethod
    def read(cls, record: bytes) -> tuple["Ports", str]:
        fields, name = json.loads(record)
        return cls(**fields), name

    def check_shapes(self, shapes: Mapping[str, Sizes]) -> None:
        """The engine's own messages name the options of `build`."""
        for name, want in self.inputs.items():
            got = shapes[name]
            if len(got) != len(want) or any(0 <= size != other for size, other in zip(want, got, strict=True)):
                raise Error(
                    f"'{name}' has shape {format_shape(got)}, but the model was compiled for {format_shape(want)}. "
                    "Compile it with the other axes in dynamic_shapes= too, and with shapes= that include this one."
                ) from None
        if nearest_profile(self.profiles, shapes) is None:
            given = " and ".join(f"'{name}' has shape {format_shape(shapes[name])}" for name in self.profiles[0])
            raise Error(
                f"{given}, but the model was compiled for {format_ranges(self.profiles)}. Compile it with shapes= "
                "that include this call's."
            ) from None
