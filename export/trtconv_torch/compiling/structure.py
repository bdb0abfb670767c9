"""Between a model's own arguments and results, and the flat lists of tensors that its engine takes and gives."""

import copy
import dataclasses
import inspect
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch.exporting.flat import is_data_element, numpy_leaves, parts_of
from trtconv_torch.internals.dispatch import pytree
from trtconv_torch.recognisers.spconv import is_sparse, with_rows

Maker = Callable[[Iterator[Tensor]], Any]
_GRID = ("spatial_shape", "batch_size", "tensor_stride")
_PLAIN = (type(None), bool, int, float, str)


class Arguments:
    """The example's. All but its tensors are constants of the engine, so a call must repeat them."""

    def __init__(
        self,
        signature: inspect.Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        numpy_inputs: Collection[str] = (),
    ) -> None:
        self._signature = signature
        named = self._named(args, kwargs)
        given = [*list(named)[: len(args)], *kwargs]  # In the order of the engine's inputs.
        leaves, self._structure = pytree.tree_flatten_with_path({name: named[name] for name in (*given, *named)})
        arrays = numpy_leaves(leaves, numpy_inputs)
        self._leaves = []  # Each with its place, whether it is an input, and what a call must repeat.
        for path, leaf in leaves:
            name, keys = cast(Any, path[0]).key, pytree.keystr(path[1:])
            is_input = name in given and (isinstance(leaf, Tensor) or path in arrays or (is_sparse(leaf) and not keys))
            self._leaves.append((name + keys, is_input, _fixed_part(leaf, is_input)))
        # A call that is spelled as the example was, and nests nothing, needs no binding and no walk.
        is_flat = [place for place, _, _ in self._leaves[: len(given)]] == given
        self._spelling = (len(args), dict.fromkeys(kwargs).keys()) if is_flat else None

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        try:
            if self._spelling and self._spelling == (len(args), kwargs.keys()):
                leaves = [*args, *(kwargs[name] for name in self._spelling[1])]
            else:
                leaves = self._structure.flatten_up_to(self._named(args, kwargs))
        except (TypeError, ValueError) as error:
            raise Error(f"the arguments are not laid out as those that the model was compiled with: {error}") from None
        tensors = []
        for leaf, (place, is_input, fixed) in zip(leaves, self._leaves, strict=False):
            if (found := _fixed_part(leaf, is_input)) != fixed:
                values = f" It was {fixed[1]}, and is {found[1]}." * (bytes not in (type(fixed[1]), type(found[1])))
                raise Error(
                    f"the argument '{place}' is not as in the example.{values} Only the values of tensors and their "
                    "dynamic sizes may change. Compile the model again for this call."
                )
            if is_input:
                tensors += [leaf] if isinstance(leaf, Tensor) else _tensors_in(leaf)
        return tensors

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if (kind := self._signature.parameters[name].kind) == inspect.Parameter.VAR_POSITIONAL:
                named |= {f"{name}[{index}]": each for index, each in enumerate(value)}
            else:
                named |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
        return named


def _tensors_in(leaf: Any) -> list[Tensor]:
    """Of a sparse tensor, or of an array or a number that is an input."""
    return [leaf.features, leaf.indices] if is_sparse(leaf) else [torch.from_numpy(np.array(leaf))]


def _fixed_part(leaf: Any, is_input: bool) -> tuple[type, Any]:
    """A copy, since the caller may change an object in place."""
    if is_input and isinstance(leaf, Tensor):
        return Tensor, leaf.dtype
    if is_input and is_sparse(leaf):
        grid = {name: np.asarray(getattr(leaf, name)).tolist() for name in _GRID if hasattr(leaf, name)}
        return type(leaf), (leaf.features.dtype, leaf.indices.dtype, grid)
    if is_input and isinstance(leaf, np.ndarray | np.generic | int | float):
        return np.ndarray, np.asarray(leaf).dtype
    if isinstance(leaf, _PLAIN):
        return type(leaf), repr(leaf)
    try:
        return type(leaf), pickle.dumps(leaf)
    except (pickle.PicklingError, TypeError, AttributeError):
        return type(leaf), repr(leaf)


def maker_of(value: Any, place: str = "result") -> Maker:
    """Makes a result like this one of new tensors, which it takes in the order of the engine's outputs."""
    if isinstance(value, Tensor):
        if (dtype := value.dtype) == torch.bfloat16:
            raise Error(f"the model's {place} is in BF16. Compile the FP32 model, with precision='bf16'.")
        return lambda tensors: x if (x := next(tensors)).dtype == dtype else x.to(dtype)
    if value is None or isinstance(value, str):
        return lambda _: value
    join = _joiner(value, place)
    makers = {key: maker_of(part, f"{place}[{key!r}]") for key, part in parts_of(value)}
    return lambda tensors: join({key: make(tensors) for key, make in makers.items()})


def _joiner(value: Any, place: str) -> Callable[[dict[Any, Any]], Any]:
    kind = type(value)
    if kind is dict:
        return lambda parts: parts
    if is_sparse(value):
        return lambda parts: with_rows(value, **parts)
    if is_data_element(value):
        return lambda parts: _filled(kind(metainfo=value.metainfo), parts, setattr)
    if isinstance(value, MutableMapping):
        return lambda parts: _filled(copy.copy(value), parts, kind.__setitem__)
    if dataclasses.is_dataclass(value):
        return lambda parts: _filled(copy.copy(value), parts, object.__setattr__)
    if isinstance(value, tuple | list):
        return lambda parts: getattr(kind, "_make", kind)(list(parts.values()))
    raise Error(
        f"the model's {place} is of the type {kind.__name__}, which an engine cannot compute. Return it as a tensor, "
        "or compile a module that leaves it out."
    )


def _filled(container: Any, parts: Mapping[Any, Any], put: Callable[[Any, Any, Any], None]) -> Any:
    for key, part in parts.items():
        put(container, key, part)
    return container
