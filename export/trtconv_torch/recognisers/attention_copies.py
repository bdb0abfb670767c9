"""Deformable attention written in PyTorch, of which each model has its own copy.

A copy is found by the names of its parameters. It is replaced in a call only if it gives our operator's result on a
small random input with that call's layout and settings. So a variant, such as RT-DETR's `discrete`, stays as written.
"""

import dataclasses
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtconv_torch import ops
from trtconv_torch.recognisers.tables import Function
from trtconv_torch.untraced import untraced

# A parameter has the first role that its name fits.
_ROLES = {
    "shapes": re.compile(r"shape|spatial|_hw$"),
    "starts": re.compile(r"start"),
    "points": re.compile(r"points_(list|per)|(num|n)_points"),
    "locations": re.compile(r"loc|grid|points|coord"),
    "weights": re.compile(r"weight|attn|score"),
    "value": re.compile(r"val|feat|^v$"),
}
_TRUSTED = "multi_scale_deformable_attn_pytorch"  # mmcv's needs no proof where it does not run.
_PROBE_SIZES = ((7, 5), (3, 6), (4, 2), (2, 3))


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How a copy takes its value.

    Attributes:
        order: Its axes, as those of [batch, tokens, heads, channels].
        merged: An axis that is flattened with the next one, if any: the batch with the heads, or those with channels.
    """

    order: tuple[int, ...]
    merged: int | None = None

    @property
    def token_axis(self) -> int:
        return self.order.index(1) - (self.merged == 0)

    def theirs(self, value: Tensor) -> Tensor:
        value = value.permute(self.order)
        return value if self.merged is None else value.flatten(self.merged, self.merged + 1)

    def ours(self, value: Tensor, heads: int) -> Tensor:
        if self.merged is not None:
            value = value.unflatten(self.merged, (-1, heads) if self.merged == 0 else (heads, -1))
        back = [self.order.index(axis) for axis in range(4)]
        return value if back == sorted(back) else value.permute(back)

    def channels(self, shape: Sequence[Any], heads: int) -> Any:
        return shape[2] // heads if self.merged == 2 else shape[self.order.index(3) - (self.merged == 0)]


_LAYOUTS = {
    4: (_Layout((0, 1, 2, 3)), _Layout((0, 2, 3, 1))),
    3: (_Layout((0, 1, 2, 3), merged=2), _Layout((0, 2, 3, 1), merged=0)),
}


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)


class _Call:
    """One call's arguments by their roles. A ValueError says that they are not those of deformable attention."""

    def __init__(self, bound: inspect.BoundArguments) -> None:
        self.bound = bound
        self.names: dict[str | None, list[str]] = {role: [] for role in (*_ROLES, None)}
        for name, argument in bound.arguments.items():
            self.names[_role(name) if isinstance(argument, Tensor | list | tuple) else None].append(name)
        (self.value,), (self.locations,), (self.weights,) = map(self._given, ("value", "locations", "weights"))
        # A copy that is given the sizes twice reads the list.
        self.shapes = min(self._given("shapes"), key=lambda shapes: isinstance(shapes, Tensor))
        self.parts = [self.value] if isinstance(self.value, Tensor) else list(self.value)
        others = [bound.arguments[name] for name in (*self.names[None], *self.names["points"])]
        if (
            not all(isinstance(part, Tensor) for part in (self.locations, self.weights, *self.parts))
            or self.locations.dim() not in (5, 6)
            or self.weights.dim() not in (4, 5)
            or any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(others))
            or not self.parts
            or not 0 < len(self.shapes) <= self.locations.shape[3]
        ):
            raise ValueError
        self.heads, levels = int(self.locations.shape[2]), len(self.shapes)
        even = [int(self.locations.shape[3:-1].numel()) // levels] * levels
        self.points = list(next(iter(self._given("points")), even))

    def _given(self, role: str) -> list[Any]:
        return [self.bound.arguments[name] for name in self.names[role]]

    def form(self) -> tuple[Any, ...]:
        """All that a probe keeps of this call."""
        kept = [
            id(each) if isinstance(each, nn.Module) else each
            for each in map(self.bound.arguments.get, self.names[None])
        ]
        kinds = {name: type(argument) for name, argument in self.bound.arguments.items()}
        return kept, kinds, self.points, self.locations.shape[2:], self.weights.shape[2:]

    def run(self, layout: _Layout, reads_starts: bool) -> Tensor:
        value = self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts, layout.token_axis)
        starts = self._given("starts")[0] if reads_starts else None
        locations, weights = self.locations.flatten(3, -2), self.weights.flatten(3)
        return ops.deform_attention(
            layout.ours(value, self.heads), self.shapes, starts, locations, weights, self.points
        )

    def probe(self, layout: _Layout, channels: int, reads_starts: bool) -> "_Call":
        """Smaller and random, with locations beyond the edges. Starts that are not to be read are wrong."""
        random = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        sizes = list(itertools.islice(itertools.cycle(_PROBE_SIZES), len(self.points)))
        cells = [height * width for height, width in sizes]
        value = layout.theirs(random(2, sum(cells), self.heads, channels) - 0.5).contiguous()
        made = {
            "value": value if isinstance(self.value, Tensor) else value.split(cells, layout.token_axis),
            "locations": random(2, 11, *map(int, self.locations.shape[2:])) * 1.6 - 0.3,
            "weights": random(2, 11, *map(int, self.weights.shape[2:])),
            "shapes": sizes,
            "starts": [sum(cells[:level]) * reads_starts for level in range(len(cells))],
        }
        arguments = dict(self.bound.arguments)
        for role, new in made.items():
            for name in self.names[role]:
                old = arguments[name]
                is_numbers = isinstance(old, Tensor) and isinstance(new, list)
                arguments[name] = torch.tensor(new, dtype=old.dtype) if is_numbers else new
        return _Call(inspect.BoundArguments(self.bound.signature, arguments))


def _replacement(original: Function, args: Any, kwargs: Any, trials: dict[str, bool]) -> Callable[[], Tensor] | None:
    try:
        call = _Call(inspect.signature(original).bind(*args, **kwargs))
    except (TypeError, ValueError):
        return None
    shape = call.parts[0].shape
    for layout, reads_starts in itertools.product(_LAYOUTS.get(len(shape), ()), (False, True)):
        channels = layout.channels(shape, call.heads)
        if not isinstance(channels, int) or (reads_starts and not call.names["starts"]):
            continue
        form = repr((layout, channels, reads_starts, call.form()))
        if form not in trials:
            with untraced(), torch.autocast("cpu", enabled=False):
                trials[form] = _agrees(original, call, layout, channels, reads_starts)
        if trials[form]:
            return functools.partial(call.run, layout, reads_starts)
    return None


def _agrees(original: Function, call: _Call, layout: _Layout, channels: int, reads_starts: bool) -> bool:
    try:
        probe = call.probe(layout, channels, reads_starts)
        want = probe.run(layout, reads_starts)
        try:
            got = original(*probe.bound.args, **probe.bound.kwargs)
        except NotImplementedError:
            return getattr(original, "__name__", "") == _TRUSTED
        return bool(got.shape == want.shape and (got - want).norm() <= 1e-4 * want.norm())
    except Exception:  # The copy has another meaning, and is traced as it is written.
        return False


def _stand_in(original: Function) -> Function:
    trials: dict[str, bool] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        replacement = _replacement(original, args, kwargs, trials)
        return replacement() if replacement else original(*args, **kwargs)

    vars(call)["applies"] = lambda *args, **kwargs: _replacement(original, args, kwargs, trials) is not None
    return call


def _is_candidate(value: Any) -> bool:
    function = value.func if isinstance(value, functools.partial) else value
    if type(function) is not FunctionType or str(function.__module__).startswith(("torch.", "trtconv_torch.")):
        return False
    roles = set(map(_role, inspect.signature(function).parameters))
    return roles >= {"value", "shapes", "locations", "weights"}


def patches(model: nn.Module, classes: Iterable[type]) -> Iterator[tuple[Any, str, Any]]:
    """A copy is a layer's method or attribute, or a function of a layer's module or of a sibling that it imports."""
    homes = {home for kind in classes if (home := sys.modules.get(kind.__module__))}
    for home in list(homes):
        package = home.__name__.partition(".")[0] + "."
        homes |= {
            each for each in vars(home).values() if type(each) is ModuleType and each.__name__.startswith(package)
        }
    for owner in (*classes, *model.modules(), *homes):
        for name, value in list(vars(owner).items()):
            if type(value) is staticmethod and _is_candidate(value.__func__):
                yield owner, name, staticmethod(_stand_in(value.__func__))
            elif type(value) in (FunctionType, functools.partial) and _is_candidate(value):
                yield owner, name, _stand_in(value)
