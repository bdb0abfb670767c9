"""The sizes that the dynamic axes may take: which guards say something, and shapes that keep or break them."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trtconv.limits import Axis, Limit, Shapes, Term
from trtconv_torch.exporting.guards import Cause, Guard

Sizes = dict[Axis, int]  # By the first axis of each set that must be equal.
_EVERY_SIZE_UP_TO = 2048
_SAMPLES = 300


class SizeSpace:
    """Conditions on one axis are tried at every size in common use, and those on several at samples.

    Args:
        example, traced: The inputs' shapes in the example and in the trace.
        names: Of the dynamic axes. Those with one name and one size vary together.
    """

    def __init__(self, example: Shapes, traced: Shapes, names: Mapping[Axis, str], guards: Sequence[Guard]) -> None:
        self._example = example
        self.leader = _leaders({axis: (name, example[axis[0]][axis[1]]) for axis, name in names.items()}, guards)
        self.example = {axis: example[axis[0]][axis[1]] for axis in self.leader.values()}
        self._traced = {axis: traced[axis[0]][axis[1]] for axis in self.example}
        numbers = {number for guard in guards for number in _numbers(guard.limit.condition)}
        self._domain = {axis: _domain(size, numbers) for axis, size in self._traced.items()}
        self.guards = [guard for guard in guards if not self._only_tests_for_one(guard)]

    def shapes(self, sizes: Sizes) -> Shapes:
        shapes = {name: list(shape) for name, shape in self._example.items()}
        for (name, index), leader in self.leader.items():
            shapes[name][index] = sizes[leader]
        return shapes

    def holds(self, guard: Guard, sizes: Sizes) -> bool:
        return guard.limit.holds(self.shapes(sizes))

    def axes_of(self, guard: Guard) -> list[Axis]:
        return list(dict.fromkeys(self.leader[axis] for axis in guard.limit.axes))

    def is_lower_bound(self, guard: Guard) -> bool:
        larger = {axis: [size for size in self._domain[axis] if size >= self._traced[axis]] for axis in self._traced}
        return all(self.holds(guard, sizes) for sizes in self._samples(self.axes_of(guard), larger))

    def excludes_only(self, guard: Guard, largest: int) -> bool:
        """Whether the guard holds wherever all its sizes exceed `largest`."""
        rest = {axis: [size for size in sizes if size > largest] for axis, sizes in self._domain.items()}
        return _shows_in_samples(guard.limit) and all(
            self.holds(guard, sizes) for sizes in self._samples(self.axes_of(guard), rest)
        )

    def find(self, wanted: Sizes, keep: Sequence[Guard]) -> Sizes | None:
        """Sizes near the wanted ones at which these guards hold. Axes that are not named stay as in the example."""
        sizes = dict(self.example)
        for axis, size in wanted.items():
            own = [guard for guard in keep if self.axes_of(guard) == [axis]]
            side = size - self.example[axis]
            near = (each for each in self._near(axis, size) if (each - self.example[axis]) * side > 0)
            sizes[axis] = next((each for each in near if self._all(own, sizes | {axis: each})), sizes[axis])
        for guard in keep:
            if not self.holds(guard, sizes):
                unbroken = [guard, *(other for other in keep if self.holds(other, sizes))]
                axes = sorted(self.axes_of(guard), key=lambda axis: axis in wanted)
                tries = (sizes | {axis: size} for axis in axes for size in self._near(axis, sizes[axis]))
                sizes = next((each for each in tries if self._all(unbroken, each)), sizes)
        return sizes if self._all(keep, sizes) and sizes != self.example else None

    def breaking(self, guard: Guard, keep: Sequence[Guard]) -> list[Sizes]:
        """Along each of the guard's axes, the two nearest sizes at which it fails and the others hold."""
        found: list[Sizes] = []
        for axis in self.axes_of(guard):
            points = (self.example | {axis: size} for size in self._near(axis, self.example[axis]))
            found += itertools.islice((at for at in points if not self.holds(guard, at) and self._all(keep, at)), 2)
        empty = (self.example | {axis: 0} for axis in self.axes_of(guard))
        return found or [at for at in empty if not self.holds(guard, at) and self._all(keep, at)][:1]

    def simplified(self, guards: Iterable[Guard]) -> list[Guard]:
        """Without those that follow from others. Only the model's own decisions can exclude a size of zero."""
        guards = sorted(guards, key=lambda guard: (len(self.axes_of(guard)), self.is_lower_bound(guard)))
        allowed = dict(self._domain)
        kept: list[Guard] = []
        for guard in guards:
            axes = self.axes_of(guard)
            if _equated(guard.limit):
                kept.append(guard)
            elif len(axes) == 1:
                axis = axes[0]
                left = [size for size in allowed[axis] if self.holds(guard, self._traced | {axis: size})]
                if len(left) == 1 < len(allowed[axis]):
                    kept = [other for other in kept if self.axes_of(other) != axes or _equated(other.limit)]
                    kept.append(bound(guard, axis, "==", left[0]))
                elif left != allowed[axis]:
                    kept = [other for other in kept if not self._is_weaker(other, guard, axis)]
                    kept += self._in_plain_terms(guard, axis)
                allowed[axis] = left or allowed[axis]
            elif not _shows_in_samples(guard.limit) or any(
                not self.holds(guard, sizes) and self._all(kept, sizes) for sizes in self._samples(axes, allowed)
            ):
                kept.append(guard)
            elif not all(self.holds(guard, sizes) for sizes in self._samples(axes, allowed)) and any(
                set(self.axes_of(other)) - set(axes) and len(self.axes_of(other)) > 1 for other in kept
            ):
                kept.append(guard)  # What seems to imply it was sampled along only some of its axes.
        for guard, axis in itertools.product(guards, self.example):
            empty = self._traced | {axis: 0}
            if guard.cause == Cause.DECISION and not self.holds(guard, empty) and self._all(kept, empty):
                kept.append(bound(guard, axis, ">=", 1))
        return kept

    def _in_plain_terms(self, guard: Guard, axis: Axis) -> list[Guard]:
        """As bounds and a remainder, if they say the same."""
        domain = self._domain[axis]
        valid = [size for size in domain if self.holds(guard, self._traced | {axis: size})]
        if len(valid) < 2 or valid[1] >= _EVERY_SIZE_UP_TO:
            return [guard]
        low, step, high = valid[0], valid[1] - valid[0], valid[-1] if valid[-1] < _EVERY_SIZE_UP_TO // 2 else domain[-1]
        if valid != [size for size in domain if size in range(low, high + 1, step)]:
            return [guard]
        remainder = Limit(("==", ("%", ("size", *axis), step), low % step), guard.limit.origin)
        plain = [dataclasses.replace(guard, limit=remainder)] if step > 1 else []
        plain += [bound(guard, axis, ">=", low)] if low > step else []
        return plain + ([bound(guard, axis, "<=", high)] if high < domain[-1] else [])

    def _is_weaker(self, other: Guard, guard: Guard, axis: Axis) -> bool:
        if self.axes_of(other) != [axis] or _equated(other.limit):
            return False
        points = (self._traced | {axis: size} for size in self._domain[axis])
        return all(self.holds(other, sizes) or not self.holds(guard, sizes) for sizes in points)

    def _all(self, guards: Iterable[Guard], sizes: Sizes) -> bool:
        shapes = self.shapes(sizes)
        return all(guard.limit.holds(shapes) for guard in guards)

    def _near(self, axis: Axis, size: int) -> list[int]:
        largest = max(4 * self.example[axis], 64)
        return sorted((each for each in self._domain[axis] if each <= largest), key=lambda each: abs(each - size))

    def _only_tests_for_one(self, guard: Guard) -> bool:
        """Operators ask whether a tensor is empty or has an axis of one, to take a short cut."""
        return guard.cause == Cause.BRANCH and guard.limit.condition[0] == "!=" and self.is_lower_bound(guard)

    def _samples(self, axes: Sequence[Axis], sizes: Mapping[Axis, Sequence[int]]) -> Iterator[Sizes]:
        """For several axes: the corners, and draws that favour small sizes."""
        choices = [sizes[axis] for axis in axes]
        if len(axes) == 1:
            yield from (self._traced | {axes[0]: size} for size in choices[0])
            return
        for corner in itertools.islice(itertools.product(*((each[0], each[-1]) for each in choices)), _SAMPLES):
            yield self._traced | dict(zip(axes, corner, strict=True))
        draw = random.Random(0)
        for _ in range(_SAMPLES):
            picked = [each[int(len(each) ** draw.random()) - 1] for each in choices]
            yield self._traced | dict(zip(axes, picked, strict=True))


def bound(like: Guard, axis: Axis, relation: str, size: int) -> Guard:
    return dataclasses.replace(like, limit=Limit((relation, ("size", *axis), size), like.limit.origin))


def equates_inputs(guard: Guard) -> bool:
    return _equated(guard.limit) and len(dict(guard.limit.axes)) == 2


def _equated(limit: Limit) -> bool:
    """Whether it says only that two axes are equal."""
    match limit.condition:
        case ("==", ("size", *_), ("size", *_)):
            return True
    return False


def _shows_in_samples(limit: Limit) -> bool:
    """A condition such as h * w != 4096 fails too rarely for that."""

    def is_rare(term: Term) -> bool:
        if not isinstance(term, tuple) or term[0] == "size":
            return False
        return (term[0] == "!=" and term[2] not in (0, 1)) or any(map(is_rare, term[1:]))

    return len(limit.axes) == 1 or not is_rare(limit.condition)


def _leaders(keys: Mapping[Axis, object], guards: Iterable[Guard]) -> dict[Axis, Axis]:
    leader = {axis: next(first for first in keys if keys[first] == key) for axis, key in keys.items()}
    for guard in guards:
        if _equated(guard.limit):
            kept, merged = (leader[axis] for axis in guard.limit.axes)
            leader = {axis: kept if old == merged else old for axis, old in leader.items()}
    return leader


def _numbers(term: Term) -> Iterator[int]:
    if not isinstance(term, tuple):
        yield abs(int(term))
    elif term[0] != "size":
        for part in term[1:]:
            yield from _numbers(part)


def _domain(traced: int, numbers: Iterable[int]) -> list[int]:
    """Every small size, and those around the trace's, the guards' constants and the powers of two."""
    sizes = set(range(1, _EVERY_SIZE_UP_TO))
    for centre in (traced // 2, traced, traced * 3 // 2, traced * 2):
        sizes.update(range(centre - 64, centre + 65))
    for centre in (*numbers, *(2**power for power in range(31))):
        sizes.update((centre - 1, centre, centre + 1))
    return sorted(size for size in sizes if 0 < size < 2**31)
