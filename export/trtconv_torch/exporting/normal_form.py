"""Names what recorded operators compute, so that tensors with one name are equal for every input.

It knows what makes a test for no rows needless: empty tensors of one shape are equal, a join leaves them out, a write
at no indices does nothing, nothing is selected from nothing, and a mask that leaves nothing out selects everything.
Other steps are equal only if they are the same.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trtconv_torch.internals import tracing
from trtconv_torch.internals.dispatch import pytree, untraced

# By their names in ATen. Where these keep the type and the number of elements, they keep the elements and their order.
_RESHAPING = {"alias", "broadcast_tensors", "clone", "contiguous", "detach", "expand", "expand_as", "flatten", "narrow"}
_RESHAPING |= {"reshape", "reshape_as", "select", "slice", "squeeze", "to", "type_as", "unflatten", "unsqueeze", "view"}
_RESHAPING |= {"view_as", "lift_fresh_copy"}
_JOINING = {"cat", "concat", "concatenate"}
_AT_INDICES = {"index_add", "index_copy", "index_fill", "index_put", "index_reduce", "scatter", "scatter_add"}
_AT_INDICES |= {"scatter_reduce"}
_BY_MASK = {"nonzero", "nonzero_numpy", "where", "index"}
_SELECTING = {"slice", "nms", "_unique2", "unique_dim", "unique_consecutive"}
_FILLED = {"zeros": 0, "new_zeros": 0, "zeros_like": 0, "ones": 1, "new_ones": 1, "ones_like": 1}
_LARGEST_LITERAL = 4096
_identities: Any = WeakIdKeyDictionary()


class UnprovedError(Exception):
    """Says what differs, or why nothing is known."""


@dataclass(frozen=True, eq=False)
class Seen:
    """A tensor as it was at one step. It must not hold the tensor: PyTorch loses track of a shared new one."""

    identity: Hashable
    memory: Any
    dtype: torch.dtype
    shape: tuple[sympy.Basic, ...]


def seen(values: Any) -> Any:
    """Later steps may change a tensor's shape, and what a symbol stands for."""

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Seen(_identity(leaf), leaf.untyped_storage(), leaf.dtype, tuple(map(tracing.expression, leaf.shape)))
        return tracing.expression(leaf) if isinstance(leaf, tracing.Symbolic) else leaf

    with untraced():
        return pytree.tree_map(note, values)


@dataclass
class Tape:
    """Of one run of a function.

    Attributes:
        symbols: Those that stand for the sizes of its arguments, where they depend on the data.
        tensors: Its arguments, each with whether it shares its memory with another.
        steps: Each operator, with its arguments by name and its results.
        facts: The sizes that its branches have fixed.
    """

    symbols: list[sympy.Basic] = field(default_factory=list)
    tensors: list[tuple[Seen, bool]] = field(default_factory=list)
    steps: list[tuple[Any, dict[str, Any], Any]] = field(default_factory=list)
    facts: dict[sympy.Basic, int] = field(default_factory=dict)


class Value(NamedTuple):
    elements: int | None  # Names them, in row-major order. None if there are none.
    dtype: torch.dtype
    shape: tuple[sympy.Basic, ...]

    def __str__(self) -> str:
        sizes = ", ".join(str(size) if size.is_number else "n" for size in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')} [{sizes}]"


class Names:
    """What two runs have in common: a number for each expression, and the sizes that are fixed."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.fixed: dict[int, int] = {}

    def __call__(self, *expression: Hashable) -> int:
        return self._numbers.setdefault(expression, len(self._numbers))


class NormalForm:
    """Of one tape. Its facts go into `names`, and hold for the tapes that are read after it."""

    def __init__(self, tape: Tape, names: Names) -> None:
        self._facts, self._name = tape.facts, names
        self._sizes: dict[sympy.Basic, sympy.Basic] = {}
        self._most: dict[sympy.Basic, float] = {}  # Of the counts of masks.
        self._left_out: dict[int | None, int] = {}  # By a mask's elements, the name of its inverse's count.
        self._contents: dict[int, int | None] = {}  # By memory.
        self._views: dict[Hashable, tuple[Hashable, ...]] = {}  # By tensor, the steps that lead to it from its memory.
        self._writable: set[int] = set()
        for index, symbol in enumerate(tape.symbols):
            self._define(symbol, names("size of an argument", index))
        for index, (tensor, is_shared) in enumerate(tape.tensors):
            self._store(tensor, names("argument", index), is_writable=not is_shared)
        self._outer = {symbol for symbol in _symbols([each for each, _ in tape.tensors]) if symbol not in self._sizes}
        for step in tape.steps:
            self._apply(*step)

    def size(self, size: sympy.Basic) -> sympy.Basic:
        return sympy.sympify(size.xreplace(self._sizes)).replace(self._is_loose, self._tightened)

    def _is_loose(self, size: sympy.Basic) -> bool:
        """As min(n, 100) is, where n is the count of a mask with one element."""
        if type(size).__name__ != "Min" or len(size.args) != 2:
            return False
        limit, count = sorted(size.args, key=lambda each: not each.is_Integer)
        return bool(limit.is_Integer) and self._most.get(count, math.inf) <= int(limit)

    def _tightened(self, size: sympy.Basic) -> sympy.Basic:
        return next(each for each in size.args if not each.is_Integer)

    def value(self, tensor: Seen) -> Value:
        shape, dtype = tuple(map(self.size, tensor.shape)), tensor.dtype
        if 0 in shape:
            return Value(None, dtype, shape)
        if id(tensor.memory) not in self._contents:
            return Value(self._name("constant", tensor.identity), dtype, shape)
        elements = self._contents[id(tensor.memory)]
        for step in self._views.get(tensor.identity, (object(),)):
            elements = self._name(step, elements)
        return Value(elements, dtype, shape)

    def _described(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self._described, value))
        if isinstance(value, sympy.Basic) or type(value) is int:
            return self.size(sympy.sympify(value))
        return self.value(value) if isinstance(value, Seen) else repr(value)

    def _define(self, symbol: sympy.Basic, name: int, is_zero: bool = False) -> None:
        if symbol in self._facts:
            self._name.fixed[name] = self._facts[symbol]
        fixed = 0 if is_zero else self._name.fixed.get(name)
        unknown = sympy.Symbol(f"n{name}", integer=True)
        self._sizes[symbol] = unknown if fixed is None else sympy.Integer(fixed)

    def _store(self, tensor: Seen, elements: int | None, is_writable: bool = True) -> None:
        self._contents[id(tensor.memory)], self._views[tensor.identity] = elements, ()
        self._writable |= {id(tensor.memory)} if is_writable else set()

    def _apply(self, operator: Any, arguments: dict[str, Any], results: Any) -> None:
        kind = operator.overloadpacket.__name__.removesuffix("_")
        inputs, outputs = _tensors(arguments), _tensors(results)
        self._outer |= _symbols(arguments) - self._sizes.keys()
        described = {key: self._described(value) for key, value in arguments.items()}
        if kind in _JOINING:
            described["tensors"] = tuple(each for each in described["tensors"] if each.elements is not None)
        call = self._call(operator, described)
        self._define_sizes(kind, call, described, results)
        if tracing.writes_to_input(operator) and torch.Tag.inplace_view not in operator.tags:
            if kind == operator.overloadpacket.__name__:  # Otherwise it writes to its first argument alone.
                raise UnprovedError(f"{kind} writes to a tensor")
            self._write(kind, call, described, arguments)
            return
        for index, output in enumerate(outputs):
            candidates = inputs[index:] if kind == "broadcast_tensors" else inputs
            source = next((each for each in candidates if each.memory is output.memory), None)
            first = source or (inputs[0] if inputs else None)
            is_reshaped = kind in _RESHAPING and first is not None and self._is_as_large(first, output)
            if source is None:
                same = first if is_reshaped else self._passed_on(kind, described, inputs, output)
                filled = self._filled(kind, arguments, described)
                elements = self._name(call, index, output.dtype) if filled is None else self._name("filled", filled)
                self._store(output, self.value(same).elements if same else elements)
                if kind == "bitwise_not" and output.dtype == torch.bool:
                    self._left_out[described["self"].elements] = self._count(self.value(output))
            else:
                if id(source.memory) not in self._contents:
                    self._contents[id(source.memory)] = self._name("memory", self.value(source))
                steps = self._views.setdefault(source.identity, (self._name("view", source.identity),))
                self._views[output.identity] = steps if is_reshaped else (*steps, (call, index))

    def _call(self, operator: Any, described: dict[str, Any]) -> int:
        if torch.Tag.nondeterministic_seeded in operator.tags and described.get("train") != "False":
            return self._name(object())
        values = [each for each in described.values() if isinstance(each, Value)]
        if torch.Tag.pointwise in operator.tags and len({each.dtype for each in values}) == 1:
            described = {key: _without_leading_ones(each) for key, each in described.items()}
        return self._name(operator, *described.items())

    def _define_sizes(self, kind: str, call: int, described: dict[str, Any], results: Any) -> None:
        """The rows that one mask selects are as many from any tensor."""
        new = sorted(_symbols(results) - self._sizes.keys() - self._outer, key=lambda each: (len(str(each)), str(each)))
        source: Any = next(iter(described.values()), None)
        masks = [each for each in described["indices"] if isinstance(each, Value)] if kind == "index" else [source]
        if kind in _BY_MASK and len(masks) == len(new) == 1:
            self._define(new[0], self._count(masks[0]), masks[0].elements is None)
            if self._name.fixed.get(self._left_out.get(masks[0].elements, -1)) == 0 and new[0] not in self._facts:
                self._sizes[new[0]] = math.prod(masks[0].shape, start=sympy.Integer(1))
            elif (count := self._sizes[new[0]]).is_Symbol:
                sizes = [int(each) if each.is_Integer else self._most.get(each, math.inf) for each in masks[0].shape]
                self._most[count] = math.prod(sizes)
            return
        is_zero = len(new) == 1 and kind in _SELECTING and source.shape[_axis(described)] == 0
        for index, symbol in enumerate(new):
            self._define(symbol, self._name("size", call, index), is_zero)

    def _count(self, mask: Value) -> int:
        return self._name("count", mask.elements, math.prod(mask.shape))

    def _write(self, kind: str, call: int, described: dict[str, Any], arguments: dict[str, Any]) -> None:
        target = next(iter(arguments.values()))
        if not isinstance(target, Seen):
            raise UnprovedError(f"{kind} writes to a tensor")
        if self.value(target).elements is None or _has_no_indices(kind, described):
            return
        if (memory := id(target.memory)) not in self._writable:
            raise UnprovedError(f"{kind} writes to a tensor that other code holds")
        self._contents[memory] = self._name("write", self._contents[memory], self._views[target.identity], call)

    def _is_as_large(self, first: Seen, second: Seen) -> bool:
        a, b = (math.prod(map(self.size, each.shape), start=sympy.Integer(1)) for each in (first, second))
        return first.dtype == second.dtype and a == b

    def _passed_on(self, kind: str, described: dict[str, Any], inputs: list[Seen], output: Seen) -> Seen | None:
        """The input that the result is a copy of, if there is one."""
        parts = [each for each in inputs if self.value(each).elements is not None] if kind in _JOINING else []
        is_filter = kind == "index" and [each.dtype for each in inputs[1:]] == [torch.bool]
        same = parts[0] if len(parts) == 1 else inputs[0] if is_filter or _has_no_indices(kind, described) else None
        return same if same and self._is_as_large(same, output) else None

    def _filled(self, kind: str, arguments: dict[str, Any], described: dict[str, Any]) -> Hashable | None:
        """The value of all the result's elements, if they have one."""
        if kind == "sum" and described["self"].elements is None:
            return repr(0.0)
        fill = arguments["fill_value"] if kind in ("full", "new_full", "full_like") else _FILLED.get(kind)
        return repr(float(fill)) if isinstance(fill, int | float) and abs(fill) < 2**53 else None


def _axis(described: Mapping[str, Any]) -> int:
    return int(axis) if isinstance(axis := described.get("dim"), sympy.Integer) else 0


def _has_no_indices(kind: str, described: Mapping[str, Any]) -> bool:
    indices = described.get("indices", (described.get("index"),)) if kind in _AT_INDICES else ()
    return any(isinstance(each, Value) and each.elements is None for each in indices)


def _without_leading_ones(value: Any) -> Any:
    while isinstance(value, Value) and value.shape[:1] == (1,):
        value = value._replace(shape=value.shape[1:])
    return value


def _identity(tensor: Tensor) -> Hashable:
    """Each run makes its own literals, such as `torch.tensor([1, 2])`, so those are known by their values."""
    if tracing.is_fake(tensor) or tensor.numel() > _LARGEST_LITERAL:
        return _identities.setdefault(tensor, object())
    return repr((tensor.dtype, tensor.tolist()))


def _tensors(values: Any) -> list[Seen]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Seen)]


def _symbols(values: Any) -> set[sympy.Basic]:
    leaves = pytree.tree_leaves(values)
    sizes = [size for leaf in leaves for size in (leaf.shape if isinstance(leaf, Seen) else [leaf])]
    return {each for size in sizes if isinstance(size, sympy.Basic) for each in tracing.data_symbols_in(size)}
