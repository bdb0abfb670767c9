"""How each ATen operator reaches ONNX: by our decomposition, by a checked translation of PyTorch's, or not at all."""

import threading
from collections.abc import Callable
from typing import Any

from trtconv_torch.exporting.decompositions import (  # noqa: F401  Each registers its decompositions.
    arithmetic,
    boxes,
    complex_numbers,
    draws,
    element_types,
    factories,
    indexing,
    layers,
    linear_systems,
    pooling,
    reducing,
    resizing,
    segments,
)
from trtconv_torch.exporting.decompositions.checked import is_checked
from trtconv_torch.exporting.decompositions.writing import DECOMPOSITIONS
from trtconv_torch.internals.decomposing import Table, pytorchs_decompositions


def amend(table: Table) -> Table:
    """PyTorch's table leaves alone whatever it can translate. This one leaves only what is known to come out right."""
    unchecked = {operator: steps for operator, steps in pytorchs_decompositions().items() if not is_checked(operator)}
    table = unchecked | table
    for operator, ours in (*DECOMPOSITIONS, *boxes.of_torchvision()):
        table[operator] = _before(ours, table.get(operator))
    return table


def _before(ours: Callable[..., Any], theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    """PyTorch's way is taken where ours returns NotImplemented, and where ours calls the same operator."""
    running = threading.Lock()

    def decompose(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented
        if not running.locked():
            with running:
                result = ours(*args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented and theirs else result

    return decompose
