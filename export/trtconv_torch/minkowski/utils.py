"""`MinkowskiEngine.utils`: from clouds to a batch of sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtconv.errors import Error


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu") -> Tensor:
    """A kernel of two axes is taken for [outputs, inputs], as MinkowskiEngine takes it."""
    torch.nn.init.kaiming_normal_(
        tensor.detach().permute(2, 1, 0) if tensor.dim() == 3 else tensor, a, mode, nonlinearity
    )
    return tensor


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> Tensor:
    parts = []
    for frame, part in enumerate(map(torch.as_tensor, coords)):
        part = part.floor() if part.is_floating_point() and not dtype.is_floating_point else part
        parts.append(torch.nn.functional.pad(part.to(dtype), (1, 0), value=frame))
    return torch.cat(parts).to(device or "cpu")


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    if [part.shape[0] for part in coords] != [part.shape[0] for part in feats]:
        raise Error("sparse_collate takes as many rows of features as of coordinates in each cloud.")
    batch = (
        batched_coordinates(coords, dtype, device or torch.as_tensor(coords[0]).device),
        torch.cat([torch.as_tensor(part) for part in feats]),
    )
    if labels is None:
        return batch
    are_arrays = isinstance(labels[0], Tensor | np.ndarray)
    return *batch, torch.cat([torch.as_tensor(part) for part in labels]) if are_arrays else list(labels)


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keeps the first point of each cell. A cell whose points differ in their labels gets `ignore_label`."""
    given = torch.as_tensor(coordinates)
    if quantization_size is not None and not np.array_equal(quantization_size, 1):
        size = np.asarray(quantization_size).tolist()
        size = (
            given.new_tensor(size, dtype=torch.float32) if isinstance(coordinates, Tensor) and np.ndim(size) else size
        )
        given = torch.as_tensor(coordinates / size)
    cells = (given.floor() if given.is_floating_point() else given).int().to(device)
    _, firsts, groups = np.unique(cells.cpu().numpy(), axis=0, return_index=True, return_inverse=True)
    index, inverse = np.sort(firsts), np.argsort(np.argsort(firsts))[groups.reshape(-1)]
    maps = [torch.from_numpy(each).to(cells.device) for each in (index, inverse)]
    if return_maps_only and labels is None:
        return tuple(maps) if return_inverse else maps[0]
    results: list[Any] = [cells[maps[0]], *([] if features is None else [features[index]])]
    if labels is not None:
        results.append(labels[index])
        results[-1][inverse[np.asarray(labels[index][inverse] != labels)]] = ignore_label
        if isinstance(coordinates, np.ndarray):  # Only with labels does MinkowskiEngine give NumPy arrays back.
            results[0], maps = results[0].numpy(), [each.numpy() for each in maps]  # type: ignore[misc]
    results += maps[:1] * return_index + maps[1:] * return_inverse
    return tuple(results) if len(results) > 1 else results[0]
