"""Knows the values of small tensors that are made of constants and sizes, so that Python can read them in a trace."""

import dataclasses
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary
from torch.utils.weak import WeakIdKeyDictionary

from trtconv_torch.exporting import data_sizes
from trtconv_torch.exporting.batch_sizes import LastFrames
from trtconv_torch.exporting.follow_example import ExampleValues, is_read
from trtconv_torch.exporting.size_rewrites import listed
from trtconv_torch.internals import tracing
from trtconv_torch.internals.dispatch import function_modes, pytree, untraced, version
from trtconv_torch.internals.hooks import Hook, Intercepted, hooked

LARGEST = 64  # Elements.
_RANDOM = re.compile(r"rand|normal|uniform|bernoulli|multinomial|dropout|poisson|exponential|gumbel|rrelu|^__get__$")
# These only move elements, so each element of the result is one of the first argument's.
_MOVING = {"__getitem__", "unbind", "cat", "concat", "stack", "view", "reshape", "flatten", "flip", "squeeze"}
_MOVING |= {"unsqueeze", "clone", "contiguous", "detach", "split", "chunk", "repeat", "expand"}
_CASTING = {"to", "long", "int", "cpu", "cuda", "type_as"}
_MAKING = {"tensor", "as_tensor", "new_tensor"}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "__eq__")
# These compute whole numbers, which NumPy can do on dynamic sizes too.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{"__floordiv__": operator.floordiv, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{name: np.frompyfunc(getattr(operator, name.strip("_")), 2, 1) for name in _COMPARISONS},
    "__rsub__": lambda right, left: left - right,
    "div": lambda a, b, rounding_mode: {"floor": operator.floordiv}[rounding_mode](a, b),
    "prod": lambda a, dim=None, keepdim=False: np.prod(a, dim, keepdims=keepdim),
    "sum": lambda a, dim=None, keepdim=False: np.sum(a, dim, keepdims=keepdim),
    "cumsum": lambda a, dim: np.cumsum(a, dim),
}
_CONVERSIONS: dict[str, Any] = {"tolist": None, "item": lambda number: number, "__bool__": bool, "__int__": int}
# These take numbers, for which models give tensors.
_OF_NUMBERS = {"linspace", "arange", "zeros", "ones", "empty", "full", "tensor", "as_tensor"}
_OF_A_TENSOR_AND_NUMBERS = {"view", "reshape", "expand", "repeat", "split", "split_with_sizes", "narrow", "unflatten"}
_OF_A_TENSOR_AND_NUMBERS |= {"interpolate", "pad", "topk", "new_zeros", "new_ones", "new_full", "new_tensor"}


@dataclasses.dataclass
class _Known:
    values: Tensor  # At the sizes of the trace.
    sources: Tensor  # For each element, its entry in the list of sources.
    version: int


@dataclasses.dataclass
class _Source:
    sizes: tuple[Any, ...] = ()  # The dynamic sizes that an element depends on.
    is_size: bool = False  # Whether it is the only one of them, unchanged.
    guesses: tuple[Callable[[], None], ...] = ()  # Each makes the graph check a value that was taken from the example.


class KnownValues(TorchFunctionMode):
    """Each call on known tensors is made a second time, on real ones. `followed` answers for the unknown tensors."""

    def __init__(self, model: nn.Module, followed: ExampleValues | None, frames: LastFrames) -> None:
        super().__init__()
        self._model, self._followed = model, followed.replay() if followed else None
        self._frames = frames
        self._buffers = {name: buffer for name, buffer in _constants(model) if buffer.numel() <= LARGEST}
        self._known: Any = WeakIdKeyDictionary()
        self._sources = [_Source()]

    def __enter__(self) -> Any:
        for name, fake in _constants(self._model):
            if name in self._buffers and tracing.is_fake(fake):
                self._note_constant(fake, self._buffers[name])
        for held in (value for module in self._model.modules() for value in vars(module).values()):
            if type(held) is Tensor and _is_small(held):  # A plain attribute stays real in a trace.
                self._note_constant(held, held)
        return super().__enter__()

    def _note_constant(self, tensor: Tensor, real: Tensor) -> None:
        with untraced():
            self._known[tensor] = _Known(real, torch.zeros_like(real, dtype=torch.long), version(tensor))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # In a branch of torch.cond.
            return func(*args, **kwargs)
        if is_read(func):
            return self._read(func, name, args, kwargs)
        if name in _OF_NUMBERS or name in _OF_A_TENSOR_AND_NUMBERS:
            first = int(name not in _OF_NUMBERS or (name in _MAKING and len(args) > 0 and isinstance(args[0], Tensor)))
            args = (*args[:first], *map(self._as_numbers, args[first:]))
            kwargs = {key: self._as_numbers(value) if key != "input" else value for key, value in kwargs.items()}
        elif name in ("__getitem__", "__setitem__"):
            args = (args[0], self._with_plain_slices(args[1]), *args[2:])
        operands = self._operands(name, args, kwargs)
        result = func(*args, **kwargs)
        if operands is not None and not _RANDOM.search(name):
            self._repeat(func, name, args, kwargs, operands, result)
        elif name == "lift_fresh_copy.default" and _is_small(args[0]) and not tracing.is_fake(args[0]):
            self._note_constant(result, args[0])  # Modes see `torch.Tensor([2, 3])` only as it enters the trace.
        elif (guess := self._frames.guess(name, args, result)) is not None:
            source = self._add(_Source(guesses=(data_sizes.checking_frames(result, guess),)))
            dtype, device = result.dtype, result.device
            with untraced():
                values = torch.tensor(guess, dtype=dtype, device=device)
                self._known[result] = _Known(values, torch.tensor(source, device=device), version(result))
        return result

    def _lookup(self, tensor: Tensor) -> _Known | None:
        known = self._known.get(tensor)
        return known if known is not None and known.version == version(tensor) else None

    def _operands(self, name: str, args: Any, kwargs: Any) -> dict[int, _Known] | None:
        """By their identities, if all the tensors whose values count are known."""
        counting = args[1:] if name.startswith("new_") else args[:1] if name in _CASTING else args
        tensors = [leaf for leaf in pytree.tree_leaves((counting, kwargs)) if isinstance(leaf, Tensor)]
        found = {id(tensor): known for tensor in tensors if (known := self._lookup(tensor))}
        return found if all(id(tensor) in found for tensor in tensors) or name == "_shape_as_tensor" else None

    def _repeat(self, func: Any, name: str, args: Any, kwargs: Any, operands: dict[int, _Known], result: Any) -> None:
        written = args[0] if name == "__setitem__" else result
        targets = list(written) if isinstance(written, tuple | list) else [written]
        if not targets or not all(map(_is_small, targets)):
            return
        if name == "_shape_as_tensor":
            func, name, args, kwargs = torch.tensor, "tensor", (args[0].shape,), {}
        sizes: list[Any] = []
        _mapped(lambda leaf: sizes.append(leaf) if isinstance(leaf, tracing.Symbolic) else None, (args, kwargs))
        if any(tracing.example_value(size) is None for size in sizes):
            return

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                known = operands.get(id(leaf))
                return known.values.clone() if known else torch.empty(0, dtype=leaf.dtype, device=leaf.device)
            return tracing.example_value(leaf) if isinstance(leaf, tracing.Symbolic) else leaf

        with untraced():
            real_args = _mapped(real, args)
            values = func(*real_args, **_mapped(real, kwargs))
            values = real_args[0] if name == "__setitem__" else values
            values = list(values) if isinstance(values, tuple | list) else [values]
            sources = self._trace_sources(func, name, args, kwargs, operands, sizes, values)
        if name in _COMPARISONS or (name in _ARITHMETIC and values[0].dtype in (torch.int32, torch.int64)):
            sources = self._computed_sources(_ARITHMETIC[name], args, kwargs) or sources
        for target, value, source in zip(targets, values, sources, strict=True):
            self._known[target] = _Known(value, source.to(value.device), version(target))

    def _computed_sources(self, compute: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor] | None:
        """Makes each element of the result a dynamic size of its own, if those of the operands are."""
        if any(self._guesses(each) for each in args if isinstance(each, Tensor)):
            return None
        numbers = [self._numbers(each) if isinstance(each, Tensor) else each for each in args]
        if any(number is None and each is not None for number, each in zip(numbers, args, strict=True)):
            return None
        arrays = [
            _objects(number) if isinstance(each, Tensor | SymInt) else each
            for number, each in zip(numbers, args, strict=True)
        ]
        try:
            result = compute(*arrays, **kwargs)
        except (TypeError, KeyError):  # An option that is not modelled.
            return None
        listing = result.tolist() if isinstance(result, np.ndarray) else result
        entries = _mapped(lambda x: self._add(_Source((x,), True)) if isinstance(x, tracing.Symbolic) else 0, listing)
        with untraced():
            return [torch.tensor(entries, dtype=torch.long)]

    def _trace_sources(
        self, func: Any, name: str, args: Any, kwargs: Any, operands: dict[int, _Known], sizes: Any, values: Any
    ) -> list[Tensor]:
        used = {index for known in operands.values() for index in known.sources.flatten().tolist()} - {0}
        is_whole = not values[0].is_floating_point() and values[0].dtype != torch.bool
        if name in _MAKING and sizes and not operands and args:

            def entry(leaf: Any) -> int:
                return self._add(_Source((leaf,), is_whole)) if isinstance(leaf, tracing.Symbolic) else 0

            return [torch.tensor(_mapped(entry, listed(args[name == "new_tensor"])))]
        if used and not sizes and name in _CASTING and is_whole and args[0].dtype != torch.bool:
            return [operands[id(args[0])].sources]
        rest = pytree.tree_leaves((args[1:], kwargs))
        if used and not sizes and name in _MOVING and not any(isinstance(leaf, Tensor | torch.dtype) for leaf in rest):
            moved = func(_mapped(lambda tensor: operands[id(tensor)].sources, args[0]), *args[1:], **kwargs)
            return list(moved) if isinstance(moved, tuple | list) else [moved]
        sizes = (*sizes, *(size for index in used for size in self._sources[index].sizes))
        guesses = tuple({guess: None for index in used for guess in self._sources[index].guesses})
        source = _Source(tuple({id(size): size for size in sizes}.values()), guesses=guesses)
        index = self._add(source) if sizes or guesses else 0
        return [torch.full(value.shape, index) for value in values]

    def _add(self, source: _Source) -> int:
        self._sources.append(source)
        return len(self._sources) - 1

    def _guesses(self, tensor: Tensor) -> list[Callable[[], None]]:
        with untraced():
            used = set(known.sources.flatten().tolist()) if (known := self._lookup(tensor)) else set()
        return [guess for index in used for guess in self._sources[index].guesses]

    def _numbers(self, tensor: Tensor) -> Any:
        """As `tolist` gives them, with dynamic sizes as such. None if an element is unknown or computed from one."""
        if (known := self._lookup(tensor)) is None:
            return None
        with untraced():
            values, sources = known.values.tolist(), known.sources.tolist()
        if any(self._sources[i].sizes and not self._sources[i].is_size for i in pytree.tree_leaves(sources)):
            return None
        for check in self._guesses(tensor):
            check()
        return pytree.tree_map(lambda value, index: (*self._sources[index].sizes, value)[0], values, sources)

    def _as_numbers(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            items = [item if _is_small(item) and item.dim() else self._as_numbers(item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        found = self._numbers(value) if isinstance(value, Tensor) else None
        return value if found is None else found

    def _with_plain_slices(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return tuple(map(self._with_plain_slices, index))
        return slice(*self._as_numbers([index.start, index.stop, index.step])) if isinstance(index, slice) else index

    def _read(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        followed = self._followed() if self._followed else None
        if name in _CONVERSIONS and (numbers := self._numbers(args[0])) is not None:
            return numbers if name == "tolist" else _CONVERSIONS[name](*pytree.tree_leaves(numbers))
        operands = self._operands(name, args, kwargs)
        if operands is not None and (name != "item" or followed is not None):
            with untraced():
                used = {index for known in operands.values() for index in known.sources.flatten().tolist()}
                real = [operands[id(value)].values if id(value) in operands else value for value in args]
                answer = getattr(func, "__wrapped__", func)(*real, **kwargs)
            for size in (size for index in used for size in self._sources[index].sizes):
                tracing.fixed(size)  # The answer holds for this size alone.
            for check in (guess for index in used for guess in self._sources[index].guesses):
                check()
            return answer
        if followed is not None:
            if name == "tolist":
                list(map(int, args[0].shape))  # The list has these lengths for good.
            return followed
        return args[0].tolist() if name == "tolist" else func(*args, **kwargs)


def showing_tolist() -> Any:
    """A traced tensor has a `tolist` of its own, which modes do not see."""

    def tolist(read: Intercepted, tensor: Tensor) -> Any:
        if has_torch_function_unary(tensor) and any(isinstance(mode, KnownValues) for mode in function_modes()):
            return handle_torch_function(Tensor.tolist, (tensor,), tensor)
        return read(tensor)

    return hooked({Hook.TENSOR_AS_LIST: tolist})


def _constants(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Parameters of integers are not trained. Lift-splat models keep their grid's size in one."""
    integers = [(name, each) for name, each in model.named_parameters() if not each.is_floating_point()]
    return [*model.named_buffers(), *integers]


def _objects(numbers: Any) -> Any:
    """Nested lists as an array that leaves dynamic sizes as they are."""
    leaves, shape = pytree.tree_leaves(numbers), []
    while isinstance(numbers, list):
        shape.append(len(numbers))
        numbers = numbers[0] if numbers else None
    return np.fromiter(leaves, object, len(leaves)).reshape(shape)


def _is_small(value: Any) -> bool:
    return isinstance(value, Tensor) and all(isinstance(size, int) for size in value.shape) and value.numel() <= LARGEST


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_mapped(function, item) for item in value)
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_mapped(function, (value.start, value.stop, value.step)))
    return function(value)
