"""What Python knows of an operator. It mirrors the OperatorSpec in plugins/ops, with weights in their logical order."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from trtconv.errors import Error, quoted
from trtconv.operators.packing import Packing
from trtconv.operators.shapes import Shape

DOMAIN, NODE_PREFIX = "trtconv", "Trtconv"
UNTIMED = "auto"  # The `tactic` of a plugin whose kernel the cost model chooses.


class Role(enum.Enum):
    FEATURES = enum.auto()  # The arithmetic's type.
    POSITIONS = enum.auto()  # The arithmetic's type, or FP32 if they arrive so.
    WEIGHTS = enum.auto()  # The arithmetic's type, packed.
    FLOATS = enum.auto()  # FP32.
    INDICES = enum.auto()  # int32.


@dataclass(frozen=True)
class RowCount:
    """Which count says how many of a port's rows are real. The others are padding."""

    port: str  # The input or output that holds it.
    axis: int = 0  # Of the rows.
    of_map: bool = False  # The count is an input of the node that makes this one's map.
    per_cloud: bool = False  # It has a number for each cloud of a batch, so it counts rows only if there is one cloud.


@dataclass(frozen=True)
class Port:
    name: str
    role: Role
    optional: bool = False
    channels_first: bool = True  # False if axis 1 is not the channels, so that it is only ever linear.
    rows: RowCount | None = None
    # PyTorch's arguments are the inputs and then the attributes. This one comes after the named argument instead, as an
    # input must that a later release adds.
    after: str | None = None

    def counted_by(self, port: str, axis: int = 0, *, of_map: bool = False, per_cloud: bool = False) -> "Port":
        return replace(self, rows=RowCount(port, axis, of_map, per_cloud))

    @property
    def is_map(self) -> bool:
        """Whether it may be channels-last."""
        return self.channels_first and self.role in (Role.FEATURES, Role.POSITIONS)


@dataclass(frozen=True)
class ResolvedNode:
    """What follows from a node's attributes and its inputs' shapes."""

    output_shapes: Sequence[Shape]
    attributes: dict[str, Any]  # With the defaults filled in.
    derived: dict[str, Any]  # What the plugin cannot tell from the packed weights.
    packing: Packing | None = None


# A node's attributes and the shapes of its inputs, by name. A shape is None for an input that is left out.
Arguments = SimpleNamespace
# A ResolvedNode's output shapes, derived attributes and packing.
Resolution = tuple[Sequence[Shape], dict[str, Any], Packing | None]


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # An int, a float, a str, a tuple of ints or one of floats, which also settles the attribute's kind.
    defaults: Mapping[str, Any]
    # Checks its arguments, and may fill in those whose default depends on the shapes. An operator that stands for
    # several layers has none: it is made for a precision, from layers that have been checked.
    resolver: Callable[[Arguments], Resolution] | None = None
    # Nodes are written in this version, and read in any up to it. docs/formats.md says what each added.
    version: int = 1
    trains: bool = True  # False for one that only engines get, which needs no gradient.

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        """Those of torch.ops.trtconv, in their order."""
        names = [*(port.name for port in self.inputs if not port.after), *self.defaults]
        for port in self.inputs:
            if port.after:
                names.insert(names.index(port.after) + 1, port.name)
        return tuple(names)

    @property
    def portable(self) -> bool:
        """Whether a file without a precision may hold it."""
        return self.resolver is not None

    @property
    def counts_rows(self) -> bool:
        return any(port.rows for port in self.inputs)

    @property
    def node_type(self) -> str:
        return NODE_PREFIX + self.name.title().replace("_", "")

    @property
    def differentiable(self) -> bool:
        gives_floats = any(port.role != Role.INDICES for port in self.outputs)
        return self.trains and gives_floats and any(port.role == Role.FEATURES for port in self.inputs)

    def port(self, name: str) -> int:
        return [port.name for port in self.inputs].index(name)

    def has_port(self, name: str) -> bool:
        return any(port.name == name for port in self.inputs)

    def complete(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the defaults, and checks each attribute's name and kind."""
        unknown = attributes.keys() - self.defaults.keys()
        if unknown:
            raise Error(f"{self.node_type} has no attribute {quoted(sorted(unknown))}.")
        return {name: _like(default, name, attributes.get(name, default)) for name, default in self.defaults.items()}

    def present(self, inputs: Sequence[object | None]) -> list[str]:
        """The names of the inputs that are not left out."""
        return [port.name for port, value in zip(self.inputs, inputs, strict=False) if value is not None]

    def outputs_of(self, attributes: Mapping[str, Any]) -> list[Port]:
        """Those that a plugin has. `output_types` says which, if some are optional."""
        types = attributes.get("output_types", [1] * len(self.outputs))
        return [port for port, kind in zip(self.outputs, types, strict=True) if kind]

    def input_types(self, types: Mapping[str, int]) -> tuple[int, ...]:
        """From the ONNX type of each input that is present."""
        return tuple(types.get(port.name, 0) for port in self.inputs)

    def node_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a portable node."""
        return {"version": self.version} | {name: x for name, x in self.complete(attributes).items() if x != ()}

    def plugin_attributes(self, resolved: ResolvedNode, arithmetic: str, types: Mapping[str, int]) -> dict[str, Any]:
        """Those of a node with a precision."""
        added = {"arithmetic": arithmetic, "input_types": self.input_types(types)}
        return self.node_attributes(resolved.attributes) | resolved.derived | added

    def resolve(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> ResolvedNode:
        assert self.resolver is not None, f"{self.node_type} is never portable"
        if len(shapes) > len(self.inputs):
            raise Error(f"{self.node_type} takes at most {len(self.inputs)} inputs, not {len(shapes)}.")
        arguments = Arguments(**self.complete(attributes))
        for index, port in enumerate(self.inputs):
            shape = shapes[index] if index < len(shapes) else None
            if shape is None and not port.optional:
                raise Error(f"the input '{port.name}' is missing.")
            setattr(arguments, port.name, shape)
        output_shapes, derived, packing = self.resolver(arguments)
        return ResolvedNode(output_shapes, {name: getattr(arguments, name) for name in self.defaults}, derived, packing)


def item_type(default: tuple[Any, ...]) -> Any:
    return type(default[0]) if default else int


def _like(default: Any, name: str, value: Any) -> Any:
    if isinstance(default, tuple):
        kind_of_item = item_type(default)
        if isinstance(value, tuple | list) and all(isinstance(item, int | kind_of_item) for item in value):
            return tuple(map(kind_of_item, value))
    elif isinstance(value, int | float if isinstance(default, float) else type(default)):
        return type(default)(value)
    kind = {tuple: "a list of numbers", int: "an integer", float: "a number", str: "text"}[type(default)]
    raise Error(f"the attribute '{name}' must be {kind}, not {value!r}.")
