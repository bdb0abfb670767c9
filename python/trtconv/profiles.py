"""Shape profiles: reading them as people type them, and holding them against a model's inputs."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trtconv.errors import Error, quoted
from trtconv.signature import Profile, Sizes, TensorSpec, format_shape

LARGEST_SIZE = 2**31 - 1
Ranges = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # What a user gives as `shapes`: one profile, or several.

_TIMES = r"\s*[xX*,\N{MULTIPLICATION SIGN}]\s*"
# It may hold colons, as in input:0, but not the start of a shape.
_BARE_NAME = r"[^,;\s](?:(?![:=]\s*-?[0-9?]+[xX*])[^,;])*?(?<!\s)"
_ENTRY = re.compile(
    rf"""(?:(?P<name>'[^']*'|"[^"]*"|{_BARE_NAME})\s*[:=]\s*)?
    (?:[\[(]\s*)?(?P<sizes>[0-9]{{1,18}}(?:{_TIMES}[0-9]{{1,18}})*)(?:\s*(?:,\s*)?[\])])?
    (?:\s*[,;]\s*|\s+|$)""",
    re.VERBOSE,
)


def parse_shapes(texts: Iterable[str]) -> dict[str, Sizes]:
    """Reads `x:1x3x8x8,y:1x4` and its usual variants. A shape without a name gets the name ''."""
    shapes: dict[str, Sizes] = {}
    for text in texts:
        rest = text.strip("\N{ZERO WIDTH NO-BREAK SPACE}").strip()
        while True:
            match = _ENTRY.match(rest)
            if not match:
                raise Error(f"cannot read the shapes {text!r}. Write them as name:1x3x256x256,other:1x4.")
            name = (match["name"] or "").strip("'\"")
            if name in shapes:
                raise Error(f"{text!r} gives '{name}' a second shape.")
            shapes[name] = tuple(int(size) for size in re.findall("[0-9]+", match["sizes"]))
            rest = rest[match.end() :]
            if not rest:
                break
    return shapes


def join_profiles(smallest: dict[str, Sizes], usual: dict[str, Sizes], largest: dict[str, Sizes]) -> dict[str, Profile]:
    """Where one of an input's three shapes is not given, the nearest one stands in for it."""
    profiles = {}
    for name in {**smallest, **usual, **largest}:
        middle = usual.get(name) or largest.get(name) or smallest[name]
        profiles[name] = (smallest.get(name, middle), middle, largest.get(name, middle))
    return profiles


def parse_profiles(*options: Iterable[str]) -> list[dict[str, Profile]]:
    """Takes the smallest, the usual and the largest shapes. An input's second shape is of a second profile."""
    given: list[dict[str, list[Sizes]]] = [{} for _ in options]
    for texts, found in zip(options, given, strict=True):
        for text in texts:
            for name, shape in parse_shapes([text]).items():
                found.setdefault(name, []).append(shape)
    count = max((len(shapes) for found in given for shapes in found.values()), default=1)
    for option, found in zip(("--min-shapes", "--opt-shapes", "--max-shapes"), given, strict=True):
        for name, shapes in found.items():
            if len(shapes) not in (1, count):
                raise Error(
                    f"{option} gives {f'{name!r}' if name else 'the input'} {len(shapes)} shapes, but there are "
                    f"{count} profiles. Give it one for each, or one for all."
                )
    return [
        join_profiles(*({name: shapes[index % len(shapes)] for name, shapes in found.items()} for found in given))
        for index in range(count)
    ]


def spanning(profiles: Sequence[Mapping[str, Profile]]) -> dict[str, Profile]:
    """The narrowest profile that holds them all, with the usual shapes of the first."""
    spans = {}
    for name, (_, usual, _) in profiles[0].items():
        smallest, _, largest = zip(*(profile[name] for profile in profiles), strict=True)
        spans[name] = tuple(map(min, usual, *smallest)), usual, tuple(map(max, usual, *largest))
    return spans


def nearest_profile(profiles: Sequence[Mapping[str, Profile]], shapes: Mapping[str, Sizes]) -> int | None:
    """Of those that hold the shapes, the index of the one whose usual shapes differ by the least factor."""
    distances = {}
    for index, profile in enumerate(profiles):
        axes = [axis for name, three in profile.items() for axis in zip(*three, shapes[name], strict=True)]
        if all(low <= size <= high for low, _, high, size in axes):
            distances[index] = sum(abs(math.log1p(size) - math.log1p(usual)) for _, usual, _, size in axes)
    return min(distances, key=distances.__getitem__, default=None)


def require_profile(profiles: Sequence[Mapping[str, Profile]], shapes: Mapping[str, Sizes]) -> None:
    """The shapes have their inputs' ranks."""
    if nearest_profile(profiles, shapes) is None:
        given = " with ".join(f"'{name}' of {format_shape(shapes[name])}" for name in profiles[0])
        raise Error(
            f"the engine has no profile for {given}. It takes {format_ranges(profiles)}. Build it again with "
            "--min-shapes and --max-shapes that include these shapes."
        )


def format_ranges(profiles: Sequence[Mapping[str, Profile]]) -> str:
    return ", or ".join(
        " with ".join(
            f"'{name}' from {format_shape(low)} to {format_shape(high)}" for name, (low, _, high) in each.items()
        )
        for each in profiles
    )


def resolve_profiles(shapes: Mapping[str, Any] | None, inputs: Mapping[str, TensorSpec]) -> dict[str, Profile]:
    """A checked profile for each dynamic input, from one shape or three for each name."""
    if shapes is not None and not isinstance(shapes, Mapping):
        raise Error("shapes must be a dict from an input's name to its (smallest, usual, largest) shapes.")
    given = dict(shapes or {})
    dynamic = [name for name, spec in inputs.items() if spec.shape is None or -1 in spec.shape]
    if "" in given and len(dynamic or inputs) == 1:
        given[next(iter(dynamic or inputs))] = given.pop("")
    profiles = {}
    for name, value in given.items():
        if name not in inputs:
            raise Error(f"shapes are given for '{name}', but the model's inputs are {quoted(inputs)}.")
        profiles[name] = _checked_profile(inputs[name], value)
    for name in dynamic:
        if name not in profiles:
            shape = format_shape(inputs[name].shape or (-1,))
            raise Error(
                f"the input '{name}' has the dynamic shape {shape}, so the engine needs its range. Give "
                f"--min-shapes, --opt-shapes and --max-shapes as {name}:{shape}, with a number for each ? "
                "(in Python, shapes=)."
            )
    return {name: profiles[name] for name in dynamic}


def _checked_profile(spec: TensorSpec, value: Any) -> Profile:
    try:
        three = value if hasattr(value[0], "__len__") else [value] * 3
        smallest, usual, largest = (tuple(operator.index(size) for size in shape) for shape in three)
    except (TypeError, ValueError, LookupError):
        raise Error(f"the shapes of '{spec.name}' must be (smallest, usual, largest), not {value!r}.") from None
    for shape in (smallest, usual, largest):
        spec.check_shape(shape)
    if not len(smallest) == len(usual) == len(largest) or not all(
        0 <= low <= middle <= high <= LARGEST_SIZE for low, middle, high in zip(smallest, usual, largest, strict=True)
    ):
        raise Error(
            f"the shapes of '{spec.name}' must keep 0 <= smallest <= usual <= largest < 2^31 on every axis, but are "
            f"{list(smallest)}, {list(usual)} and {list(largest)}."
        )
    return smallest, usual, largest
