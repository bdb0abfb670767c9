"""`SparseTensor`, which has one row for each site, and `TensorField`, which has one for each point."""

import copy
import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv_torch.minkowski import rows
from trtconv_torch.minkowski.manager import CoordinateManager, CoordinateMapKey
from trtconv_torch.minkowski.windows import single_tap
from trtconv_torch.ops.arguments import Ints, per_axis
from trtconv_torch.sparse_tensor import Sites, to_dense

Self = TypeVar("Self", bound="Rows")


class SparseTensorQuantizationMode(enum.Enum):
    RANDOM_SUBSAMPLE = 0  # The first row of each site, as on MinkowskiEngine's CPU.
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


Mode = SparseTensorQuantizationMode
_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "mean", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}


class Lacking(Error, AttributeError):
    """`hasattr` is false of what the stand-in lacks."""


def _merged(features: Tensor, points: Sites, sites: Sites, mode: Mode) -> Tensor:
    if mode == Mode.SPLAT_LINEAR_INTERPOLATION:
        raise Error(f"trtconv's MinkowskiEngine lacks {mode}.")
    firsts = rows.move(features, points, sites)
    if mode not in _REDUCTIONS:
        return firsts
    return rows.reduce(features, points, rows.places(sites, points)[0], firsts, _REDUCTIONS[mode])


def _arithmetic(function: Callable[[Any, Any], Tensor], in_place: bool = False) -> Callable[..., Any]:
    def method(self: "Rows", other: Any) -> "Rows":
        if isinstance(other, SparseTensor) and other.coordinate_key is not self.coordinate_key and not in_place:
            key = shared_manager([self, other])._union([self.coordinate_key, other.coordinate_key])
            mine = rows.move(self.F, self.coordinate_key.sites, key.sites)
            theirs = rows.places(other.coordinate_key.sites, key.sites)
            both = function(mine, rows.take(other.F, theirs, key.sites))
            return self._with(torch.where(theirs[0][:, None] >= 0, both, mine), key)
        result = function(self.F, on_same_sites([self, other])[1] if isinstance(other, Rows) else other)
        return self if in_place else self._with(result)

    return method


class Rows:
    """What both kinds of tensor have."""

    _F: Tensor
    coordinate_key: CoordinateMapKey
    coordinate_manager: CoordinateManager

    def _begin(self, features: Tensor, coordinates: Tensor | None, key: Any, manager: Any, device: Any) -> None:
        name = type(self).__name__
        if (coordinates is None) == (key is None) or (coordinates is None and manager is None):
            raise Error(f"a {name} takes either coordinates, or a key and its coordinate_manager.")
        places = key.sites.coordinates if coordinates is None else coordinates
        if not all(isinstance(part, Tensor) and part.dim() == 2 for part in (features, places)):
            raise Error(f"a {name}'s features and coordinates must be tensors with two axes.")
        if features.shape[0] != places.shape[0]:
            raise Error(f"a {name} got {features.shape[0]} rows of features for {places.shape[0]} coordinates.")
        self._F = features if device is None else features.to(device)
        self.coordinate_key, self.coordinate_manager = key, manager or CoordinateManager(places.shape[1] - 1)

    def _with(self: Self, features: Tensor, key: CoordinateMapKey | None = None) -> Self:
        result = copy.copy(self)
        result._F, result.coordinate_key = features, key or self.coordinate_key
        return result

    def __getattr__(self, name: str) -> Any:
        raise Lacking(f"the {type(self).__name__} of trtconv's MinkowskiEngine lacks '{name}'.")

    F = features = property(lambda self: self._F)
    C = coordinates = indices = property(lambda self: self.coordinate_key.sites.coordinates)
    D = dimension = property(lambda self: self.coordinate_manager.D)
    tensor_stride = property(lambda self: self.coordinate_key.get_tensor_stride())
    shape, device, dtype, requires_grad = (
        property(operator.attrgetter(f"_F.{name}")) for name in ("shape", "device", "dtype", "requires_grad")
    )
    __add__, __sub__ = _arithmetic(torch.add), _arithmetic(torch.sub)
    __mul__, __truediv__ = _arithmetic(torch.mul), _arithmetic(torch.div)
    __iadd__, __isub__, __imul__ = (_arithmetic(each, True) for each in (operator.iadd, operator.isub, operator.imul))

    def __len__(self) -> int:
        return len(self._F)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features of shape {list(self.shape)} on {self.coordinate_key})"

    def size(self) -> torch.Size:
        return self._F.size()

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    def _changed(self: Self, features: Tensor) -> Self:
        self._F = features
        return self

    def detach(self: Self) -> Self:
        return self._changed(self._F.detach())

    def float(self: Self) -> Self:
        return self._changed(self._F.float())

    def double(self: Self) -> Self:
        return self._changed(self._F.double())

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.C[:, 0] == batch_index][:, 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self.F[self.C[:, 0] == batch_index]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        if torch.compiler.is_exporting():
            raise Error(
                "a list with an entry for each frame (decomposed_features and its like) cannot be exported, since its "
                "length depends on the data. Return the sparse tensor, and split the engine's output by its indices."
            )
        batch = range(len(self.coordinate_manager.origin().sites.coordinates))
        return [(self.C[:, 0] == frame).nonzero()[:, 0] for frame in batch]

    decomposed_features = property(lambda self: [self.F[part] for part in self.decomposition_permutations])
    decomposed_coordinates = property(lambda self: [self.C[part, 1:] for part in self.decomposition_permutations])
    decomposed_coordinates_and_features = property(lambda self: (self.decomposed_coordinates, self.decomposed_features))


def shared_manager(tensors: Sequence[Rows]) -> CoordinateManager:
    if any(tensor.coordinate_manager is not tensors[0].coordinate_manager for tensor in tensors):
        raise Error("the tensors must have one coordinate_manager. Pass the first one's when you make the second.")
    return tensors[0].coordinate_manager


def on_same_sites(tensors: Sequence[Rows]) -> list[Tensor]:
    """Their features."""
    if any(tensor.coordinate_key is not tensors[0].coordinate_key for tensor in tensors):
        raise Error(f"the tensors must have one coordinate_map_key, but lie on different sites: {list(tensors)}.")
    return [tensor.F for tensor in tensors]


class SparseTensor(Rows):
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Ints = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self._begin(features, coordinates, coordinate_map_key, coordinate_manager, device)
        self.quantization_mode = quantization_mode
        self._given: tuple[Sites, Sites] | None = None  # The rows that it was made from, and their distinct sites.
        if coordinates is not None:
            points = rows.cells(coordinates.to(self.device), (1,) * self.D)
            sites = rows.distinct(points, tuple(per_axis("tensor_stride", tensor_stride, self.D)))
            self._F = _merged(self._F, points, sites, quantization_mode)
            self.coordinate_key, self._given = self.coordinate_manager._add(sites), (points, sites)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    coordinate_map_key = property(lambda self: self.coordinate_key)
    inverse_mapping = property(lambda self: rows.places(*self._as_given()[::-1])[0].long())
    unique_index = property(lambda self: rows.places(*self._as_given())[0].long())

    def _as_given(self) -> tuple[Sites, Sites]:
        if self._given is None or self._given[1] is not self.coordinate_key.sites:
            raise Error("only a SparseTensor that was made from coordinates knows which rows it merged.")
        return self._given

    def _with_rows(self, features: Tensor, indices: Tensor) -> "SparseTensor":
        return SparseTensor(features, indices, self.tensor_stride, quantization_mode=self.quantization_mode)

    def slice(self, X: Rows) -> "TensorField":
        """The features at each of the rows that `X` was made from."""
        if isinstance(X, SparseTensor):
            points = X._as_given()[0].coordinates
            X = TensorField(points, points, coordinate_manager=X.coordinate_manager)
        assert isinstance(X, TensorField)
        sites = self.coordinate_key.sites
        return X._with(rows.move(self.F, sites, rows.cells(X.C, sites.tensor_stride)))

    def cat_slice(self, X: "TensorField") -> "TensorField":
        if not isinstance(X, TensorField):
            raise Error("cat_slice takes a TensorField.")
        return X._with(torch.cat([self.slice(X).F, X.F], 1))

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """By linear interpolation, with zeros for absent sites."""
        sites = self.coordinate_key.sites
        corners = rows.cells(query_coordinates, sites.tensor_stride)
        window = single_tap(self.D)._replace(kernel=(2,) * self.D, dilation=sites.tensor_stride)
        neighbours = corners.map_from(sites, window)
        beyond = (query_coordinates - corners.coordinates)[:, 1:] / query_coordinates.new_tensor(sites.tensor_stride)
        terms = []
        for tap, shares in enumerate(itertools.product(*((1 - part, part) for part in beyond.split(1, 1)))):
            terms.append(rows.take(self.F, neighbours[tap : tap + 1], corners))
            for share in shares:
                terms[-1] = terms[-1] * share.to(self.dtype)
        return sum(terms[1:], terms[0])

    def interpolate(self, X: "TensorField") -> "TensorField":
        return X._with(self.features_at_coordinates(X.C))

    def dense(
        self, shape: Sequence[int] | None = None, min_coordinate: Tensor | None = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The dense tensor, the least coordinates, and the tensor stride."""
        places, exporting = self.C, torch.compiler.is_exporting()
        if min_coordinate is None:
            min_coordinate = places[:, 1:].amin(0, keepdim=True) if exporting or len(self) else places.new_zeros(self.D)
        else:
            min_coordinate = min_coordinate.to(places).reshape(1, self.D)
            places = places - torch.nn.functional.pad(min_coordinate, (1, 0))
        if contract_stride and set(self.tensor_stride) != {1}:
            places = places.div(places.new_tensor([1, *self.tensor_stride]), rounding_mode="floor")
        if shape is None and (exporting or not len(self)):
            raise Error("dense() needs a shape, to be exported or for a tensor without rows.")
        sizes = (places.amax(0) + 1).tolist() if shape is None else [int(shape[0]), *map(int, shape[2:])]
        if not exporting and ((places < 0) | (places >= places.new_tensor(sizes))).any():
            raise Error("dense() has sites outside its grid. Give a min_coordinate and a shape that hold them all.")
        dense = to_dense(self.F, places, self.coordinate_key.sites.count, sizes)
        return dense, min_coordinate, torch.tensor(self.tensor_stride, dtype=torch.int32)


class TensorField(Rows):
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Ints = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self._begin(features, coordinates, coordinate_field_map_key, coordinate_manager, device)
        self.quantization_mode = quantization_mode
        if coordinates is not None:
            stride = tuple(per_axis("tensor_stride", tensor_stride, self.D))
            self.coordinate_key = CoordinateMapKey(rows.listed(coordinates.to(self.device), None, stride), "field")
            self.coordinate_manager._first = self.coordinate_manager._first or rows.cells(self.C, (1,) * self.D)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    coordinate_field_map_key = property(lambda self: self.coordinate_key)

    def _with_rows(self, features: Tensor, indices: Tensor) -> "TensorField":
        return TensorField(features, indices, self.tensor_stride, quantization_mode=self.quantization_mode)

    def sparse(
        self,
        tensor_stride: Ints = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        key, manager = coordinate_map_key, self.coordinate_manager
        stride = key.sites.tensor_stride if key else tuple(per_axis("tensor_stride", tensor_stride, self.D))
        points = rows.cells(self.C, stride)
        key = key or manager._add(rows.distinct(points, stride))
        features = _merged(self.F, points, key.sites, quantization_mode or self.quantization_mode)
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        sites = sparse_tensor_map_key.sites
        return rows.places(sites, rows.cells(self.C, sites.tensor_stride))[0].long()
