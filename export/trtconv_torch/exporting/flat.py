"""A model as a function from named tensors to named tensors, whatever its arguments and results are nested in."""

import contextlib
import copy
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trtconv.errors import Error, quoted
from trtconv_torch.exporting import places, traced_arrays
from trtconv_torch.internals.dispatch import pytree, version
from trtconv_torch.recognisers.spconv import is_sparse, with_rows

Path = tuple[Any, ...]  # An argument's name, and the keys that lead into it.
Axes = dict[int, str]  # The names of a tensor's dynamic axes.


class FlatModel(nn.Module):
    """Its outputs are what the model returns, the arguments that it writes to, `flags`, and a `step`'s state.

    Args:
        method: One of the model's, to be called in the place of `forward`.
        state: The arguments that are state, each with the key of its next value in the result, or None.
        numpy_inputs: The keys under which the arguments hold NumPy arrays and numbers that are inputs.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        method: Callable[..., Any] | None = None,
        state: Mapping[str, Any] | None = None,
        numpy_inputs: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.model, self._method = model, method
        self.training = False
        self.signature = signature = inspect.signature(method or model.forward)
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Error(f"the example inputs do not fit the model's forward{signature}: {error}.") from None
        names = []
        for name, value in bound.items():
            kind = signature.parameters[name].kind
            if kind == inspect.Parameter.VAR_POSITIONAL:
                names += ["input"] if len(value) == 1 else [f"input_{index}" for index in range(len(value))]
            elif kind != inspect.Parameter.VAR_KEYWORD and name not in kwargs:
                names.append(name)
        self._positional = names
        self._arguments = dict(zip(names, args, strict=True)) | dict(kwargs)
        self._names, self._next_state = list(self._arguments), dict(state or {})
        defaults = {name: each.default for name, each in signature.parameters.items() if each.default is not each.empty}
        if unknown := self._next_state.keys() - (known := self._arguments | defaults).keys():
            raise Error(f"state names {quoted(unknown)}, but the model's arguments are {quoted(known)}.")
        first = {name: self._arguments.pop(name, defaults.get(name)) for name in self._next_state}
        self.held = SimpleNamespace(**pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), first))
        # By the path of each tensor that is `held`: for each dynamic axis, the input and axis whose size it has.
        self.state_axes: dict[str, dict[int, tuple[int, int]]] = {}
        self._reshaped: set[int] = set()  # The inputs whose shapes the model changes in place.
        self.step: Any = None  # In a trace of a model with state.
        self.gives_numpy = False  # Whether the model gets real arrays, which nothing can follow.
        self._sparse = {name: value for name, value in self._arguments.items() if is_sparse(value)}
        leaves, self._structure = pytree.tree_flatten_with_path(
            self._arguments | {name: _rows(value) for name, value in self._sparse.items()}
        )
        self.modes: tuple[Any, ...] = ()  # Entered around the model. The last one sees a call first.
        arrays = numpy_leaves(leaves, numpy_inputs)
        self._constants = [leaf.__class__ if isinstance(leaf, Tensor) else leaf for _, leaf in leaves]
        self._is_input = [isinstance(leaf, Tensor) or path in arrays for path, leaf in leaves]
        given = [entry for entry, is_input in zip(leaves, self._is_input, strict=True) if is_input]
        # Copies, since one tensor given twice would become one input, and the model may write to them.
        self.examples = tuple(traced_arrays.tensor_of(leaf).detach().clone() for _, leaf in given)
        self._kinds = [type(leaf) if path in arrays else Tensor for path, leaf in given]
        self.paths = [tuple(map(_key, path)) for path, _ in given]
        self.input_names = ["_".join(map(str, path)) for path in self.paths]
        self.last_call = _Call()  # torch.export undoes what forward does to a module's own lists.
        self.last_run = SimpleNamespace(result=None)  # On real tensors.
        if not self.examples:
            raise Error("the example inputs hold no tensor.")

    @property
    def roots(self) -> dict[str, Any]:
        """By name, the objects that outlive a call."""
        given = {name: value for name, value in self._arguments.items() if name not in self._sparse}
        objects = {
            "_".join(str(_key(entry)) for entry in path): leaf
            for path, leaf in pytree.tree_flatten_with_path(given)[0]
            if not isinstance(leaf, Tensor) and not is_data_element(leaf)
        }
        return {"": self.model, "method": self._method, ".": self.held, **objects}  # Its attributes keep their names.

    @places.calls_the_model
    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with contextlib.ExitStack() as entered:
            for mode in self.modes:
                entered.enter_context(mode)
            call = self.last_call
            take_state = self.step and entered.enter_context(self.step(tensors))
            if set(self._kinds) != {Tensor} and not self.gives_numpy:
                entered.enter_context(traced_arrays.following())
            result, written = self._call(list(map(_own, tensors)))
            if not torch.compiler.is_exporting():
                self.last_run.result = result
            returned = self._hold_state(result)
            written = {path: x for path, x in written.items() if all(x is not each for _, each in returned)}
            if not returned and not written:
                raise Error(f"the model returns a {type(result).__name__} with no tensor in it.")
            call.returned, call.written = [_output_name(path) for path, _ in returned], list(written)
            outputs = [*(tensor for _, tensor in returned), *written.values()]
            flags = self.flags(outputs)
            call.flags = list(flags)
            call.state, carried = take_state(outputs) if take_state else (None, ())
            return tuple(map(_own, (*outputs, *flags.values(), *carried)))

    def _hold_state(self, result: Any) -> list[tuple[Path, Tensor]]:
        """Keeps the next values of the arguments that are state, and gives the result's other tensors."""
        returned = list(_named_tensors(result, ()))
        for name, keys in self._next_state.items():
            if keys is None and not (isinstance(result, Mapping) and name in result):
                continue  # The model writes to it.
            value, path = result, tuple[Any, ...]()
            for key in (name,) if keys is None else keys if isinstance(keys, tuple) else (keys,):
                value, key = _part(value, key, name)
                path = (*path, key)
            setattr(self.held, name, value)
            returned = [entry for entry in returned if entry[0][: len(path)] != path]
        return returned

    def flags(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """By name. Only a trace has any."""
        return {}

    def _call(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[Path, Tensor]]:
        """The model's result, and by their paths the tensors that it has written to its arguments."""
        # PyTorch cannot trace `squeeze_` on an input itself.
        tensors = [x.clone() if index in self._reshaped else x for index, x in enumerate(tensors)]
        given = map(self._as_given, tensors, self._kinds)
        leaves = [
            next(given) if is_input else leaf for leaf, is_input in zip(self._constants, self._is_input, strict=True)
        ]
        leaves = [copy.deepcopy(leaf) if is_data_element(leaf) else leaf for leaf in leaves]  # Models write to them.
        arguments = pytree.tree_unflatten(leaves, self._structure)
        arguments |= {name: with_rows(example, **arguments[name]) for name, example in self._sparse.items()}
        versions = [version(tensor) for tensor in tensors]
        every = arguments | vars(self.held)
        keywords = {name: value for name, value in every.items() if name not in self._positional}
        reshaping = _Reshaping()
        with reshaping if self._reshaped or not torch.compiler.is_exporting() else contextlib.nullcontext():
            result = (self._method or self.model)(*(every[name] for name in self._positional), **keywords)
        steps = [reshaping.counts[id(tensor)] for tensor in tensors]
        self._reshaped.update(index for index, count in enumerate(steps) if count)
        versions = [old + count for old, count in zip(versions, steps, strict=True)]
        inputs = dict(zip(self.paths, tensors, strict=True))
        written = {path: x for (path, x), old in zip(inputs.items(), versions, strict=True) if version(x) != old}
        for name, value in arguments.items():
            entries = _entries(value, self._arguments[name], (name,))
            written |= {path: tensor for path, tensor in entries if tensor is not inputs.get(path)}
        return result, written

    def _as_given(self, tensor: Tensor, kind: Any) -> Any:
        """What the model writes to an array is no output."""
        if kind is Tensor:
            return tensor
        if not self.gives_numpy:
            return traced_arrays.TracedArray(tensor.clone(), kind)
        return tensor.numpy().copy() if issubclass(kind, np.ndarray) else kind(tensor.item())

    def dynamic_axes(self, wanted: Any, names: Sequence[str]) -> list[Axes]:
        """Reads `dynamic_shapes` as torch.export takes it, or keyed by the ONNX names. A list of axes will do too."""
        if wanted is None:
            return [{} for _ in names]
        if not isinstance(wanted, Mapping):
            wanted = dict(zip(self._names, wanted, strict=False))
        if unknown := wanted.keys() - {*names, *self._names}:
            raise Error(f"dynamic_shapes names {quoted(unknown)}, but the model's inputs are {quoted(names)}.")
        found = [
            _axes(name, _entry_at(wanted, (name,) if name in wanted else path), example.dim())
            for name, path, example in zip(names, self.paths, self.examples, strict=True)
        ]
        for entries, tensor in pytree.tree_flatten_with_path(vars(self.held))[0]:
            if isinstance(tensor, Tensor):
                axes = _axes(name := _state_name(entries), _entry_at(wanted, tuple(map(_key, entries))), tensor.dim())
                self.state_axes[name] = {axis: self._like(name, tensor, axis, axes[axis], found) for axis in axes}
        return found

    def _like(self, name: str, state: Tensor, axis: int, label: str, axes: Sequence[Axes]) -> tuple[int, int]:
        """A dynamic axis of an input with the same size, and by preference with the same name or number."""
        others = [(index, other) for index, own in enumerate(axes) for other in own]
        fitting = [(index, other) for index, other in others if self.examples[index].shape[other] == state.shape[axis]]
        if not fitting or state.any():
            raise Error(
                f"axis {axis} of the state '{name}' can be dynamic only if the state starts as zeros, and a dynamic "
                "axis of an input has the same size. Or give None, and let the model make its first state."
            )
        return max(fitting, key=lambda each: (axes[each[0]][each[1]] == label, each[1] == axis))

    def fit_state(self, tensors: Sequence[Tensor]) -> None:
        """Gives the first state the dynamic sizes of these inputs."""

        def fitted(entries: Any, state: Any) -> Any:
            if not (axes := self.state_axes.get(_state_name(entries))):
                return state
            sizes = {axis: tensors[index].shape[other] for axis, (index, other) in axes.items()}
            return state.new_zeros([sizes.get(axis, size) for axis, size in enumerate(state.shape)])

        vars(self.held).update(pytree.tree_map_with_path(fitted, vars(self.held)))


def _state_name(entries: Any) -> str:
    name, *keys = map(_key, entries)
    return str(name) + "".join(f"[{key!r}]" for key in keys)


def _entry_at(wanted: Any, path: Path) -> Any:
    for key in path:
        wanted = wanted.get(key) if isinstance(wanted, Mapping) else wanted and wanted[key]
    return {} if wanted is None else wanted


def numpy_leaves(leaves: Sequence[tuple[Any, Any]], keys: Collection[str]) -> set[Any]:
    """The paths of the arrays and numbers under these keys."""
    found = set()
    for key in [keys] if isinstance(keys, str) else keys:
        under = [(path, leaf) for path, leaf in leaves if key in map(_key, path)]
        numbers = {
            path
            for path, leaf in under
            if isinstance(leaf, np.ndarray | np.generic | int | float) and np.asarray(leaf).dtype.kind in "biuf"
        }
        if not numbers:
            raise Error(f"numpy_inputs names {key!r}, but no argument has an array or a number under that key.")
        found |= numbers
    return found


def _part(value: Any, key: Any, state: str) -> tuple[Any, Any]:
    """Of a result, with its key as `_named_tensors` has it."""
    parts = dict(parts_of(value))
    if key not in parts and isinstance(key, int) and -len(parts) <= key < len(parts):
        key = list(parts)[key]
    if key not in parts:
        raise Error(f"the next value of the state '{state}' is to be at {key!r}, but the result has {quoted(parts)}.")
    return parts[key], key


class _Reshaping(TorchFunctionMode):
    """Counts, by each tensor's identity, the calls that raise its version and write nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_"):
            self.counts[id(args[0])] += 1
        return func(*args, **(kwargs or {}))


def _own(tensor: Tensor) -> Tensor:
    """A real run works on copies, since the model may write to its inputs, and later to what it has returned."""
    return tensor if torch.compiler.is_exporting() else tensor.clone()


def is_data_element(value: Any) -> bool:
    """mmengine's container for an image's sizes and results."""
    return any(kind.__name__ == "BaseDataElement" for kind in type(value).__mro__)


class _Call:
    """What the outputs of the last call were."""

    returned: list[str]
    written: list[Path]
    flags: list[str]
    state: Any


def _entries(now: Any, before: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in an argument's lists and dicts, without the results that were added to a `batch_dict`."""
    if isinstance(now, Tensor):
        yield path, now
    elif isinstance(now, list | tuple | dict) and not is_data_element(now):
        old = (
            before if isinstance(before, dict) else dict(enumerate(before)) if isinstance(before, list | tuple) else {}
        )
        holds_inputs = isinstance(now, dict) and any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(before))
        keys = getattr(now, "_fields", range(len(now)))
        for index, key in enumerate(now if isinstance(now, dict) else keys):
            place = key if isinstance(now, dict) else index
            if place in old or not holds_inputs:
                yield from _entries(now[place], old.get(place), (*path, key))


def _rows(sparse: Any) -> dict[str, Tensor]:
    return {"features": sparse.features, "indices": sparse.indices}


def _key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def _axes(name: str, entry: Any, rank: int) -> Axes:
    if not isinstance(entry, Mapping | tuple | list):
        raise Error(f"dynamic_shapes has {entry!r} for '{name}'. Give a list of axes, or a dict from axis to name.")
    if not isinstance(entry, Mapping):
        listed = all(isinstance(item, int) for item in entry)
        entry = dict.fromkeys(entry, "") if listed else dict(enumerate(entry))
    axes = {}
    for axis, size in entry.items():
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise Error(f"dynamic_shapes names the axis {axis!r} of '{name}', which has {rank} axes.")
        if size is not None and not isinstance(size, int) and size != torch.export.Dim.STATIC:
            label = size if isinstance(size, str) else getattr(size, "__name__", "")
            axes[axis % rank] = label or f"{name}_{axis % rank}"
    return axes


def _named_tensors(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if any(kind.__name__ in ("BaseInstance3DBoxes", "BaseBoxes") for kind in type(value).__mro__):  # OpenMMLab's.
        value = value.tensor
    if isinstance(value, Tensor):
        yield path, value
        return
    path = path or (("output",) if is_sparse(value) else ())
    for key, item in parts_of(value):
        yield from _named_tensors(item, (*path, key))


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if is_sparse(value):
        return _rows(value).items()
    if isinstance(value, Mapping) or is_data_element(value):
        return value.items() if isinstance(value, Mapping) else sorted(value.items())  # Its keys are a set.
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return ()


def _output_name(path: tuple[Any, ...]) -> str:
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
