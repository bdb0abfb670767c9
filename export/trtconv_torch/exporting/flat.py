"""A model as a function from named tensors to named tensors, whatever its arguments and results are nested in."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtconv.errors import Error, quoted
from trtconv_torch.recognisers.spconv import is_sparse, with_rows

ROOT = "model."  # FlatModel's name for the user's model.
Axes = dict[int, str]  # The names of a tensor's dynamic axes.


class FlatModel(nn.Module):
    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.training = False
        signature = inspect.signature(model.forward)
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
        self._sparse = {name: value for name, value in self._arguments.items() if is_sparse(value)}
        leaves, self._structure = pytree.tree_flatten_with_path(
            self._arguments | {name: _rows(value) for name, value in self._sparse.items()}
        )
        self.modes: tuple[Any, ...] = ()  # Entered around the model. The last one sees a call first.
        self._constants = [leaf.__class__ if isinstance(leaf, Tensor) else leaf for _, leaf in leaves]
        self._is_input = [isinstance(leaf, Tensor) for _, leaf in leaves]
        # Copies, since one tensor given twice would become one input, and the model may write to them.
        self.examples = tuple(leaf.detach().clone() for _, leaf in leaves if isinstance(leaf, Tensor))
        self.paths = [tuple(map(_key, path)) for path, leaf in leaves if isinstance(leaf, Tensor)]
        self.input_names = ["_".join(map(str, path)) for path in self.paths]
        self._outputs = _Names()  # torch.export undoes what forward does to a module's own lists.
        if not self.examples:
            raise Error("the example inputs hold no tensor.")

    @property
    def output_names(self) -> list[str]:
        """Known once forward has run."""
        return self._outputs.names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        leaves = [
            next(given) if is_input else leaf for leaf, is_input in zip(self._constants, self._is_input, strict=True)
        ]
        leaves = [copy.deepcopy(leaf) if _is_data_element(leaf) else leaf for leaf in leaves]  # Models write to them.
        arguments = pytree.tree_unflatten(leaves, self._structure)
        arguments |= {name: with_rows(example, **arguments[name]) for name, example in self._sparse.items()}
        positional = [arguments.pop(name) for name in self._positional]
        with contextlib.ExitStack() as entered:
            for mode in self.modes:
                entered.enter_context(mode)
            result = self.model(*positional, **arguments)
        outputs = list(_named_tensors(result, ()))
        if not outputs:
            raise Error(f"the model returns a {type(result).__name__} with no tensor in it.")
        self._outputs.names = [_output_name(path) for path, _ in outputs]
        return tuple(tensor for _, tensor in outputs)

    def dynamic_axes(self, wanted: Any, names: Sequence[str]) -> list[Axes]:
        """Reads `dynamic_shapes` as torch.export takes it, or keyed by the ONNX names. A list of axes will do too."""
        if wanted is None:
            return [{} for _ in names]
        if not isinstance(wanted, Mapping):
            wanted = dict(zip(self._arguments, wanted, strict=False))
        if unknown := wanted.keys() - {*names, *self._arguments}:
            raise Error(f"dynamic_shapes names {quoted(unknown)}, but the model's inputs are {quoted(names)}.")
        found = []
        for name, path, example in zip(names, self.paths, self.examples, strict=True):
            entry = wanted
            for key in (name,) if name in wanted else path:
                entry = entry.get(key) if isinstance(entry, Mapping) else entry and entry[key]
            found.append(_axes(name, {} if entry is None else entry, example.dim()))
        return found


def resized(example: Tensor, shape: Sequence[int], vary: bool = False) -> Tensor:
    """An input of another shape, of the example's own slices in their order, so that indices stay valid.

    With `vary`, a repeated slice of floats is rolled, or a batch of equal images would hide a mix-up between them.
    """
    if not example.numel():
        return example.new_zeros(shape)
    for axis, (old, new) in enumerate(zip(example.shape, shape, strict=True)):
        if old != new:
            picked = torch.linspace(0, old - 1, new, dtype=torch.float64, device=example.device).round().long()
            example = example.index_select(axis, picked)
            others = [other for other in range(example.dim()) if other != axis and example.shape[other] > 8]
            if vary and others and new > old and example.is_floating_point():
                repeats = (picked.diff() == 0).nonzero()[:, 0] + 1
                rolled = example.index_select(axis, repeats).roll(axis + 1, max(others, key=example.size))
                example = example.index_copy(axis, repeats, rolled)
    return example


def _is_data_element(value: Any) -> bool:
    """mmengine's container for an image's sizes and results."""
    return any(kind.__name__ == "BaseDataElement" for kind in type(value).__mro__)


class _Names:
    names: list[str]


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
    if isinstance(value, Tensor):
        yield path, value
        return
    items: Any = ()
    if is_sparse(value):
        path, items = path or ("output",), _rows(value).items()
    elif isinstance(value, Mapping) or _is_data_element(value):
        items = value.items() if isinstance(value, Mapping) else sorted(value.items())  # Its keys are a set.
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    for key, item in items:
        yield from _named_tensors(item, (*path, key))


def _output_name(path: tuple[Any, ...]) -> str:
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
