"""Holds each stand-in against the code that it replaces, and gives the model's check that code wherever it can run."""

import dataclasses
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trtconv.errors import Error
from trtconv_torch.exporting import differences, places, sparse_originals
from trtconv_torch.exporting.sparse_originals import NoReferenceError
from trtconv_torch.internals.dispatch import pytree
from trtconv_torch.recognisers.replacement import Replacement, replacement_in
from trtconv_torch.recognisers.spconv import is_sparse
from trtconv_torch.recognisers.tables import Note

_UNINITIALISED = (torch.empty, torch.empty_like, Tensor.new_empty)
_NOT_RUN = "the original was not run"


@dataclasses.dataclass
class Originals:
    """Its `wrap` and its `reference` are for `patching.exportable`.

    Attributes:
        compare: Whether `wrap` runs each original too, as it may where the tensors are real.
    """

    compare: bool = False
    errors: list[Error] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    # By a layer and what was replaced in it: why that was not compared in some call, or None.
    _reasons: dict[tuple[str, str], str | None] = dataclasses.field(default_factory=dict)
    # The forwards of registered layers that ran on a GPU, which the check leaves out. Nothing says that the extension
    # of such a layer would refuse the CPU's memory.
    _left_out: set[Any] = dataclasses.field(default_factory=set)
    _in_original: bool = False

    @property
    def replaced(self) -> dict[str, str]:
        """By a layer's name, the classes and functions that were replaced in it."""
        return _by_layer((layer, name) for layer, name in self._reasons)

    @property
    def uncompared(self) -> dict[str, str]:
        """By a layer's name, why a replacement in it could not be compared with its original."""
        return _by_layer((layer, reason) for (layer, _), reason in self._reasons.items() if reason)

    def wrap(self, owner: Any, attribute: str, value: Any) -> Any:
        """Runs the stand-ins, and notes them."""
        return self._through(self._stand_in, value)

    def reference(self, owner: Any, attribute: str, value: Any) -> Any:
        """Runs the originals, and a stand-in only where its original cannot run or is known to be wrong."""
        return self._through(self._original_or_stand_in, value)

    def _through(self, run: Callable[[Replacement, Any, Any], Any], value: Any) -> Any:
        if (replacement := replacement_in(value)) is None:
            return value

        def call(*args: Any, **kwargs: Any) -> Any:
            return _original(replacement, args, kwargs) if self._in_original else run(replacement, args, kwargs)

        return dataclasses.replace(replacement, stand_in=call).value()

    def _stand_in(self, replacement: Replacement, args: Any, kwargs: Any) -> Any:
        place = places.of_stack(traceback.walk_stack(sys._getframe()))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Note)
            if self.compare:
                got, want, reason = self._both(replacement, args, kwargs)
            else:
                got, want, reason = replacement.stand_in(*args, **kwargs), None, _NOT_RUN
        self.warnings += [f"{each.message}{place}" for each in caught if each.category is Note]
        key = place.layer, replacement.name
        if key not in self._reasons or (self.compare and (reason or self._reasons[key] == _NOT_RUN)):
            self._reasons[key] = reason
        if replacement.is_registered and self.compare and any(tensor.is_cuda for tensor in _tensors(got).values()):
            self._left_out.add(replacement.original)
        output = replacement.output(*args, **kwargs)
        ours = _entries(replacement, got if output is None else output, args)
        if not reason and (difference := _difference(ours, _entries(replacement, want, args))):
            self.errors.append(_refusal(replacement, difference, place))
        return got

    def _original_or_stand_in(self, replacement: Replacement, args: Any, kwargs: Any) -> Any:
        if replacement.is_registered and replacement.original in self._left_out:
            return replacement.stand_in(*args, **kwargs)
        got, want, reason = self._both(replacement, args, kwargs)
        if reason:
            return got
        if replacement.entries and got is None:
            return dict.update(args[0], want)
        if (output := replacement.output(*args, **kwargs)) is None:
            return want
        output.copy_(want)
        return got

    def _both(self, replacement: Replacement, args: Any, kwargs: Any) -> tuple[Any, Any, str | None]:
        """The stand-in's result, and the original's on copies of the arguments, or why there is none.

        The stand-in runs first. It refuses arguments that do not fit, on which compiled code might end the process.
        """
        try:
            copies, reason = pytree.tree_map(lambda each: _copied(each, args), (args, kwargs)), None
        except Exception as error:
            copies, reason = None, _reason(error)
        gpus = {tensor.device for tensor in _tensors((args, kwargs)).values() if tensor.is_cuda}
        with torch.random.fork_rng(list(gpus), replacement.is_registered):  # Both draw the same numbers.
            got = replacement.stand_in(*args, **kwargs)
        if copies is None:
            return got, None, reason
        try:
            with mock.patch.object(self, "_in_original", True), sparse_originals.running(args):
                want = _result(replacement, *copies)
        except Exception as error:
            return got, None, _reason(error)
        if is_sparse(got) and is_sparse(want):
            sparse_originals.keep_map(args, got, want)
            want = sparse_originals.in_order_of(got, want, replacement.name)
        return got, want, None


def _refusal(replacement: Replacement, difference: str, place: places.Place) -> Error:
    if replacement.is_registered:
        return Error(
            f"the function that is registered for {replacement.name} differs from it: {difference}.{place}\n"
            "Correct that function. If the difference is meant, make that change in the model itself."
        )
    return Error(
        f"{replacement.name} computes something else than what trtconv replaces it with: {difference}. Its extension "
        f"may be another than the one of that name that trtconv knows.{place}\n"
        "Give the layer a forward in PyTorch with trtconv_torch.register_layer."
    )


def _by_layer(pairs: Iterator[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, dict[str, None]] = {}
    for layer, text in pairs:
        found.setdefault(layer, {})[text] = None
    return {layer: ", ".join(texts) for layer, texts in found.items()}


class _Zeroed(TorchFunctionMode):
    """An extension that is only a dummy then leaves zeros, by which it is known."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in _UNINITIALISED else result


def _original(replacement: Replacement, args: Any, kwargs: Any) -> Any:
    if fault := replacement.fault(*args, **kwargs):
        raise NoReferenceError(fault)
    return replacement.original(*args, **kwargs)


def _result(replacement: Replacement, args: Any, kwargs: Any) -> Any:
    """Of the original, if it is one that can be held against."""
    if (output := replacement.output(*args, **kwargs)) is not None:
        output.zero_()
    with _Zeroed():
        result = _original(replacement, args, kwargs)
    result = args[0] if replacement.entries and result is None else result if output is None else output
    if not any(tensor.any() for tensor in _tensors(result).values()):
        raise NoReferenceError("the original gives no tensor or only zeros, as a dummy for a missing extension would")
    return result


def _entries(replacement: Replacement, result: Any, args: Any) -> Any:
    """What is compared of a result."""
    held = args[0] if replacement.entries and result is None else result
    return {key: held[key] for key in replacement.entries if key in held} if replacement.entries else result


def _reason(error: Exception) -> str:
    if isinstance(error, NoReferenceError):
        return str(error)
    cause = str(error).strip().partition("\n")[0][:200]
    return f"the original does not run here ({type(error).__name__}{': ' * bool(cause)}{cause})"


def _copied(value: Any, args: Any) -> Any:
    if is_sparse(value) and not isinstance(value, type):
        return sparse_originals.copied(value, args[0] if args else None)
    if isinstance(value, dict):  # Of a class of its own, which may give `copy` and attributes other meanings.
        copy = dict.__new__(type(value))
        vars(copy).update(vars(value))
        dict.update(copy, value)
        return copy
    return value.clone() if isinstance(value, Tensor) else value


def _tensors(result: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Tensor]:
    """By where they are in the result. A sparse tensor's rows are sorted."""
    is_indices = isinstance(result, list) and result and all(isinstance(each, int | np.integer) for each in result)
    if isinstance(result, Tensor | float) or is_indices:
        return {path: torch.as_tensor(result)}
    if is_sparse(result):
        result = sparse_originals.sorted_rows(result)
    elif isinstance(getattr(result, "hard", None), Tensor):  # CEASC's mask.
        result = [result.hard]
    parts = (
        result.items() if isinstance(result, dict) else enumerate(result) if isinstance(result, tuple | list) else ()
    )
    return {place: tensor for key, part in parts for place, tensor in _tensors(part, (*path, key)).items()}


def _difference(got: Any, want: Any) -> str | None:
    found = _tensors(got)
    for place, theirs in _tensors(want).items():
        if (ours := found.get(place)) is None:
            return "its result has other parts"
        # Rounding may flip one element of a mask, which is a large share of its row.
        error = differences.distance(ours, theirs) if ours.is_floating_point() else differences.errors(ours, theirs)[0]
        # On a GPU the original may multiply in TF32.
        if error > differences.tolerance([ours.dtype, theirs.dtype, *([torch.float16] if theirs.is_cuda else [])]):
            return differences.describe(float(error), ours, theirs)
    return None
