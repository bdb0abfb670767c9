"""Finds out whether a model has state: what `forward` changes, and a later call reads.

A value that each call leaves the same and that owes nothing to the inputs' values is a cache. Any other value that
changes is marked, and followed through one more call.
"""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trtconv.errors import Error, quoted
from trtconv_torch.exporting import differences, eager
from trtconv_torch.exporting.flat import FlatModel
from trtconv_torch.exporting.follow_example import is_read
from trtconv_torch.exporting.snapshot import Slot, Snapshot, same
from trtconv_torch.exporting.state.unknowns import Read, Unknown, in_message
from trtconv_torch.internals.dispatch import pytree, unwrapped

_ONLY_FOR_ITS_FORM = re.compile(r"new_|.*_like$")  # Of their first argument, these read the shape or the type alone.
_OTHER_FOR_ITS_FORM = re.compile(r"to$|.*_as$")
INPUTS = frozenset(["the inputs"])
_OVERWRITING = ("copy_", "fill_", "zero_", "__setitem__")


class Marks(TorchFunctionMode):
    """Follows the names that the values in each tensor's memory have come from.

    `stop_at` says of which names it raises a `Read` when Python asks for such a value.
    """

    def __init__(self, stop_at: Callable[[frozenset[str]], bool] = lambda _: False) -> None:
        super().__init__()
        self.stop_at = stop_at
        self.steps: list[Any] | None = None  # If it is a list: what is computed of marked values, and with what.
        self._names: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()

    def of(self, value: Any) -> frozenset[str]:
        return frozenset().union(*(self._names.get(tensor.untyped_storage(), ()) for tensor in _tensors(value)))

    def add(self, value: Any, names: frozenset[str]) -> None:
        for tensor in _tensors(value) if names else ():
            self._names[tensor.untyped_storage()] = self.of(tensor) | names

    def _operand(self, value: Any) -> Any:
        if issubclass(type(value), Tensor):
            return None if self.of(value) else value
        return value if type(value) in (int, float) else repr(value) if type(value) in (bool, str, slice) else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        operands = args[1:] if _ONLY_FOR_ITS_FORM.match(name) else args[:1] if _OTHER_FOR_ITS_FORM.match(name) else args
        if name in _OVERWRITING and _is_whole(args[0], args[1] if name == "__setitem__" else ...):
            names = self.of(args[1:])
            self._names.pop(args[0].untyped_storage(), None)
        else:
            names = self.of((operands, kwargs))
        if self.stop_at(names) and (is_read(func) or name in ("numpy", "__array__")) and not in_message():
            raise Read(*names)
        result = func(*args, **kwargs)
        if names and self.steps is not None and (name == "__setitem__" or any(True for _ in _tensors(result))):
            self.steps += [name, *map(self._operand, pytree.tree_leaves((args, kwargs)))]
        self.add(args[0] if name in ("__setitem__", "__set__") else result, names)
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(value):
        if type(leaf) is slice:
            yield from _tensors([leaf.start, leaf.stop, leaf.step])
        elif issubclass(type(leaf), Tensor) and leaf.layout == torch.strided:
            yield unwrapped(leaf)


def _is_whole(tensor: Tensor, index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    every = all(entry is ... or (isinstance(entry, slice) and entry == slice(None)) for entry in entries)
    return every and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def without_iterators(model: FlatModel) -> Snapshot:
    """Puts an Unknown in the place of each, since nothing could undo a step of theirs."""
    start = Snapshot(model.roots)
    settable = [slot for slot in start.iterators if slot.set]
    for slot in settable:
        slot.set(Unknown(slot.name, type(slot.value)))  # type: ignore[misc]
    return Snapshot(model.roots) if settable else start


class Search:
    """To be used inside `eager.running`."""

    def __init__(self, model: FlatModel) -> None:
        self._model, self._start = model, without_iterators(model)
        self._marks = Marks()
        self._marks.add(model.examples, INPUTS)
        self._has_advanced = False  # Whether the first call has read an iterator.

    def first_call(self, *modes: Any) -> list[Tensor]:
        """On the example."""
        try:
            return eager.run(self._model, self._model.examples, self._marks, *modes)
        except Read:
            self._has_advanced = True
            return []

    def finds_state(self, first: Sequence[Tensor]) -> bool:
        """`first` is what the first call gave."""
        if hidden := [name for name, contents in self._start.hidden.items() if contents.have_changed()]:
            raise Error(
                f"the model keeps state that cannot be carried: {quoted(hidden)} changes in each call. Keep it in a "
                "tensor, and draw random numbers with PyTorch."
            )
        if self._has_advanced:
            return True
        if not (self._from_inputs(self._start) or self._start.has_new_objects() or self._start.changes()):
            return False
        try:
            return self._is_read_later(first)
        except (Exception, Read):  # The model cannot be called twice, or a call reads what it may not.
            return True

    def _from_inputs(self, snapshot: Snapshot) -> list[Slot]:
        return [slot for slot in snapshot.arrays if self._marks.of(slot.value)]

    def _is_read_later(self, first: Sequence[Tensor]) -> bool:
        model = self._model
        with contextlib.suppress(Exception):  # If the model cannot be called twice, the next call fails too.
            with self._marks:
                others = [x * 0.75 if x.is_floating_point() else x for x in model.examples]
            eager.run(model, others, self._marks)
        before = Snapshot(model.roots)
        again, steps = self._noted_call()
        varying = before.changes() + self._from_inputs(Snapshot(model.roots))
        if varying and _read_by_next_call(model, varying, len(first)):
            return True
        if len(again) != len(first) or not all(map(differences.agree, again, first)):
            return True
        self._start.restore()  # Equal results prove nothing: a first call must take the same steps as a later one.
        return not same(self._noted_call()[1], steps)

    def _noted_call(self) -> tuple[list[Tensor], list[Any]]:
        steps = self._marks.steps = list[Any]()
        try:
            return eager.run(self._model, self._model.examples, self._marks), steps
        finally:
            self._marks.steps = None


def _read_by_next_call(model: FlatModel, varying: Sequence[Slot], outputs: int) -> bool:
    marks = Marks(stop_at=bool)
    for slot in varying:
        if isinstance(slot.value, Tensor):
            marks.add(slot.value, frozenset([slot.name]))
        elif slot.set is None:
            return True
        else:
            slot.set(Unknown(slot.name, type(slot.value)))
    results = eager.run(model, model.examples, marks)
    return bool(marks.of(results)) or len(results) != outputs
