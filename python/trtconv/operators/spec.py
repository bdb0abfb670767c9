"""What Python knows of an operator. It mirrors the OperatorSpec in plugins/ops, with weights in their logical order."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trtconv.errors import Error, quoted
from trtconv.operators.shapes import Shape

DOMAIN = "trtconv"
NODE_VERSION = 1
CHANNEL_ALIGNMENT = 8


class Role(enum.Enum):
    FEATURES = enum.auto()  # The arithmetic's type.
    POSITIONS = enum.auto()  # The arithmetic's type, or FP32 if they arrive so.
    WEIGHTS = enum.auto()  # The arithmetic's type, packed.
    FLOATS = enum.auto()  # FP32.
    INDICES = enum.auto()  # int32.


@dataclass(frozen=True)
class Port:
    name: str
    role: Role
    optional: bool = False
    channels_first: bool = True  # False if axis 1 is not the channels, so that it is only ever linear.

    @property
    def is_map(self) -> bool:
        """Whether it may be channels-last."""
        return self.channels_first and self.role in (Role.FEATURES, Role.POSITIONS)


@dataclass(frozen=True)
class Packing:
    """Weights as a kernel reads them: reshaped to `view`, transposed, reshaped, and zero-padded on the last axis."""

    view: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    # After the transposition, these entries of axis 1 are taken. The one past its end is zero.
    picks: tuple[int, ...] | None = None

    @property
    def padding(self) -> int:
        return -self.shape[-1] % CHANNEL_ALIGNMENT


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
    # Checks its arguments, and may fill in those whose default depends on the shapes.
    resolver: Callable[[Arguments], Resolution]

    @property
    def node_type(self) -> str:
        return "Trtconv" + self.name.title().replace("_", "")

    @property
    def differentiable(self) -> bool:
        return any(port.role == Role.FEATURES for port in self.inputs)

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

    def resolve(self, shapes: Sequence[Shape | None], attributes: Mapping[str, Any]) -> ResolvedNode:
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
