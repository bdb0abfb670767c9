"""Everything that a forward could change and that outlives the call, so that changes can be found and undone."""

import functools
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import (
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trtconv_torch.exporting import places
from trtconv_torch.exporting.hidden_contents import Contents, contents_of
from trtconv_torch.internals import tracing
from trtconv_torch.internals.dispatch import pytree, version

MISSING: Any = object()
PLAIN = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device, np.generic, range)
_REGISTRIES = ("_buffers", "_modules", "_parameters")  # A module shows their entries as its own attributes.
# The modules of Python's library whose containers are written in Python. Its other objects may lead to a whole program.
_WITH_CONTAINERS = ("argparse", "collections", "queue", "weakref", "_weakrefset")
_Cached = type(functools.cache(print))


@dataclass(frozen=True, eq=False)
class Slot:
    """A place that holds a value. `name` is its path from the model, such as `bank.frames[0]`."""

    name: str
    value: Any
    set: Callable[[Any], None] | None = None
    is_foreign: bool = False  # Whether it lies in an object of a package that is not the model's.
    within: Any = None  # The Attribute that it is, or the container that it is in.


@dataclass(frozen=True)
class Attribute:
    """An object's or a class's attribute, or a variable. Its value is MISSING while it does not exist."""

    name: str = field(compare=False)
    holder: "_Holder" = field(compare=False)
    owner: int
    key: str

    def get(self) -> Any:
        return self.holder.get(self.key)

    def set(self, value: Any) -> None:
        self.holder.put(self.key, value)


@dataclass(frozen=True)
class Change:
    """The attributes that lead to it, and the identities of what is changed in place on the way."""

    name: str
    attributes: list[Attribute]
    identities: set[int]
    is_container: bool = False


class _Holder:
    """A container, or some attributes of an object."""

    def __init__(self, slot: Slot, keys: set[str] | None = None, as_attributes: bool = False) -> None:
        self.slot, self.owner, self.keys, self.as_attributes = slot, slot.value, keys, as_attributes
        self.saved = dict(self.items())

    def items(self) -> list[tuple[Any, Any]]:
        """It hashes no key, since a trace may have left sizes as keys."""
        owner = self.owner
        if self.keys is not None:
            return [(key, value) for key in self.keys if (value := _attribute(owner, key)) is not MISSING]
        if isinstance(owner, dict):
            return list(base_of(owner).items(owner))
        return list(vars(owner).items() if isinstance(owner, type) else enumerate(owner))

    def slot_at(self, key: Any, value: Any) -> Slot:
        name, owner = self.slot.name, self.owner
        if not self.as_attributes:
            name = f"{name}[{key!r}]"
        elif key not in _REGISTRIES and not isinstance(owner, CellType):
            name = f"{name}.{key}".lstrip(".")
        write = (
            setattr
            if self.keys is not None or isinstance(owner, type)
            else getattr(base_of(owner), "__setitem__", None)
        )
        within = Attribute(name, self, id(owner), key) if self.as_attributes else owner
        return Slot(name, value, write and functools.partial(write, owner, key), self.slot.is_foreign, within)

    def get(self, key: str) -> Any:
        if self.keys is not None:
            return _attribute(self.owner, key)
        return (vars(self.owner) if isinstance(self.owner, type) else self.owner).get(key, MISSING)

    def put(self, key: str, value: Any) -> None:
        if self.get(key) is value:
            return
        if self.keys is not None or isinstance(self.owner, type):
            delattr(self.owner, key) if value is MISSING else setattr(self.owner, key, value)
        elif value is MISSING:
            del self.owner[key]
        else:
            self.owner[key] = value

    def is_untouched(self) -> bool:
        now = self.items()
        pairs = zip(now, self.saved.items(), strict=False)
        return len(now) == len(self.saved) and all(a is b and (k is j or k == j) for (k, a), (j, b) in pairs)

    def changes(self) -> Iterator[Slot]:
        now = dict(self.items())
        if now.keys() != self.saved.keys() and not self.as_attributes:
            yield self.slot
            return
        for key in {**self.saved, **now}:
            if not same(now.get(key, MISSING), self.saved.get(key, MISSING)):
                yield self.slot_at(key, now.get(key, MISSING))

    def restore(self) -> None:
        if self.is_untouched():
            return
        if self.keys is not None or isinstance(self.owner, type):
            for key in {**dict(self.items()), **self.saved}:
                self.put(key, self.saved.get(key, MISSING))
        else:
            refill(self.owner, self.saved)


def refill(container: Any, items: Mapping[Any, Any]) -> None:
    """The keys matter only to a dict."""
    base = base_of(container)
    base.clear(container)
    for key, value in items.items():
        if isinstance(container, dict):
            base.__setitem__(container, key, value)
        else:
            (set.add if base is set else base.append)(container, value)


def is_helper(value: Any) -> bool:
    """Whether its attributes are all that it holds, as far as can be told."""
    kind = type(value)
    if issubclass(kind, Tensor | np.ndarray):
        return False
    return issubclass(kind, nn.Module | SimpleNamespace) or places.is_users(_file_of(kind.__module__))


def _slots_of(kind: type) -> set[str]:
    bases = (base for base in kind.__mro__ if places.is_users(_file_of(base.__module__)))
    return {name for base in bases for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)}


def attributes_of(value: Any) -> dict[str, Any]:
    slots = {
        name: _attribute(value, name) for name in sorted(() if isinstance(value, tuple) else _slots_of(type(value)))
    }
    own = _attribute(value, "__dict__")
    return {name: each for name, each in slots.items() if each is not MISSING} | (own if isinstance(own, dict) else {})


def base_of(container: Any) -> Any:
    """Its built-in class, since a subclass's methods may convert or refuse what they are given."""
    return next(kind for kind in (OrderedDict, dict, list, deque, set) if isinstance(container, kind))


def _attribute(owner: Any, key: str) -> Any:
    try:
        return vars(owner).get(key, MISSING) if isinstance(owner, ModuleType) else object.__getattribute__(owner, key)
    except (AttributeError, ValueError):  # An empty slot or cell.
        return MISSING


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and (
            a.equal(b) or bool(((a == b) | ((a != a) & (b != b))).all())
        )
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, (*PLAIN, torch.Size)) or type(a) is not type(b):
        return type(a) is type(b) and bool(a == b)
    (first, structure), (second, other) = pytree.tree_flatten(a), pytree.tree_flatten(b)
    return not structure.is_leaf() and structure == other and all(map(same, first, second))


def _differs(a: Any, b: Any) -> bool:
    return a is not b and not (issubclass(type(a), PLAIN) and type(a) is type(b) and a == b)


def _has_version(array: Any) -> bool:
    return isinstance(array, Tensor) and not array.is_inference()


def _file_of(module: str) -> str:
    home = sys.modules.get(module)
    return "<typed>" if home is None or module == "__main__" else vars(home).get("__file__") or "<built-in>"


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


class Snapshot:
    """Of the roots' attributes, containers and helper objects, and of the variables and classes that their code names.

    Code is followed in the user's project and in the packages of the model's layers. Of any other package it takes only
    the objects that those hold, since one step further may lie a whole program, with threads of its own.

    Attributes:
        arrays: The tensors and NumPy arrays among them, at every place that holds one.
        iterators: The generators and built-in iterators, whose state cannot be seen.
        hidden: By their paths, the other objects whose state is not in attributes.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.arrays: list[Slot] = []
        self.iterators: list[Slot] = []
        self.hidden: dict[str, Contents] = {}
        self._holders: list[_Holder] = []
        self._copies: dict[int, tuple[Slot, Any, Any]] = {}  # An array's place, its memory, and its values.
        self._caches: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._slots: dict[int, list[Slot]] = {}  # Every place of each object.
        layers = [layer for root in roots.values() if isinstance(root, nn.Module) for layer in root.modules()]
        self._packages = {base.__module__.partition(".")[0] for kind in set(map(type, layers)) for base in kind.__mro__}
        self._named = {"forward", "__call__"}  # A class's other methods count once some code names them.
        self._methods: list[tuple[str, Slot]] = []
        self._pending = deque(Slot(name, value) for name, value in roots.items())
        while self._pending:
            while self._pending:
                self._visit(self._pending.popleft())
            self._pending += [slot for name, slot in self._methods if name in self._named]
            self._methods = [entry for entry in self._methods if entry[0] not in self._named]

    def has_new_objects(self) -> bool:
        return not all(holder.is_untouched() for holder in self._holders)

    def changes(self) -> list[Slot]:
        """The places that hold another value by now, with that value. A container that has grown counts as a whole."""
        written = [slot for slot, _, values in self._copies.values() if not same(slot.value, values)]
        return [*(slot for holder in self._holders for slot in holder.changes()), *written]

    def holds(self, value: Any) -> bool:
        return id(value) in self._seen and not issubclass(type(value), PLAIN)

    def contents(self) -> tuple[list[dict[Any, Any]], dict[int, int]]:
        """What `changed_since` compares with."""
        versions = {key: version(memory) for key, (_, memory, _) in self._copies.items() if _has_version(memory)}
        return [dict(holder.items()) for holder in self._holders], versions

    def changed_since(self, contents: Any, is_marked: Callable[[Any], Any]) -> Iterator[Change]:
        """An assignment or a write counts even if it leaves equal values, since other inputs may not."""
        for holder, before in zip(self._holders, contents[0], strict=True):
            now = dict(holder.items())
            keys = [key for key in {**before, **now} if _differs(now.get(key, MISSING), before.get(key, MISSING))]
            if holder.as_attributes:
                yield from (Change(slot.name, [slot.within], set()) for slot in (holder.slot_at(k, None) for k in keys))
            elif keys or list(now) != list(before):
                yield self._change_in(holder.slot, is_container=True)
        for key, (slot, memory, values) in self._copies.items():
            was_written = key in contents[1] and version(memory) != contents[1][key]
            if was_written or is_marked(slot.value) or not same(slot.value, values):
                yield self._change_in(slot)

    def _change_in(self, slot: Slot, is_container: bool = False) -> Change:
        change, pending = Change(slot.name, [], {id(slot.value)}, is_container), [slot.value]
        while pending:
            for each in self._slots.get(id(pending.pop()), ()):
                if type(each.within) is Attribute:
                    change.attributes.append(each.within)
                elif each.within is not None and id(each.within) not in change.identities:
                    change.identities.add(id(each.within))
                    pending.append(each.within)
        return change

    def restore(self, clear_caches: bool = False) -> None:
        for holder in self._holders:
            holder.restore()
        for contents in self.hidden.values():
            contents.restore()
        for slot, memory, values in self._copies.values():
            if not same(slot.value, values):
                memory[...] = values
                if isinstance(memory, Tensor):
                    slot.value.data = memory
        for cache in self._caches if clear_caches else ():
            cache.cache_clear()

    def _is_own(self, module: str, file: str = "") -> bool:
        file = file or _file_of(module)
        return places.is_users(file) and ("-packages" not in file or module.partition(".")[0] in self._packages)

    def _hold(self, slot: Slot, keys: set[str] | None = None, as_attributes: bool = True) -> None:
        self._holders.append(holder := _Holder(slot, keys, as_attributes))
        for key, value in holder.saved.items():
            if isinstance(value, PLAIN):
                continue
            inner = holder.slot_at(key, value)
            if isinstance(holder.owner, type) and (callable(value) or hasattr(type(value), "__get__")):
                self._methods.append((key, inner))
            elif as_attributes and key in _REGISTRIES and isinstance(value, dict):
                self._hold(inner)
            else:
                self._pending.append(inner)

    def _visit(self, slot: Slot) -> None:
        value = slot.value
        kind: Any = type(value)
        if issubclass(kind, Tensor | np.ndarray) and not tracing.is_fake(value):
            self._copy(slot)
        elif kind is GeneratorType or kind.__module__ == "itertools" or kind.__name__.endswith("_iterator"):
            self.iterators.append(slot)
        self._slots.setdefault(id(value), []).append(slot)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if (contents := contents_of(value)) is not None:
            self.hidden[slot.name] = contents
        if issubclass(kind, threading.local):
            self._hold(replace(slot, value=vars(value), set=None))
        if issubclass(kind, dict | list | deque | set):
            self._hold(slot, as_attributes=False)
        elif issubclass(kind, tuple | frozenset):
            self._pending += [
                Slot(f"{slot.name}[{index}]", item, None, slot.is_foreign, value) for index, item in enumerate(value)
            ]
        if kind is FunctionType:
            self._visit_function(slot)
        elif issubclass(kind, MethodType | functools.partial | staticmethod | classmethod | property | _Cached):
            self._caches += [value] if kind is _Cached else []
            parts = ("__func__", "__self__", "__wrapped__", "func", "args", "keywords", "fget", "fset")
            self._pending += [Slot(slot.name, getattr(value, part, None), None, slot.is_foreign) for part in parts]
        elif issubclass(kind, type):
            if self._is_own(str(value.__module__)):
                self._hold(Slot(value.__name__, value))
                self._pending += [Slot("", base) for base in value.__bases__]
        elif (
            issubclass(kind, nn.Module | SimpleNamespace)
            or kind.__module__ in _WITH_CONTAINERS
            or self._is_own(kind.__module__)
        ):
            self._visit_object(slot)
        elif not slot.is_foreign and not issubclass(kind, ModuleType) and places.is_users(_file_of(kind.__module__)):
            self._visit_object(replace(slot, is_foreign=True))

    def _visit_object(self, slot: Slot) -> None:
        kind = type(slot.value)
        if isinstance(attributes := _attribute(slot.value, "__dict__"), dict):
            self._hold(replace(slot, value=attributes, set=None))
        if slots := _slots_of(kind):
            self._hold(slot, slots)
        self._pending.append(Slot("", kind))

    def _visit_function(self, slot: Slot) -> None:
        function, code = slot.value, slot.value.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_own(str(function.__globals__.get("__name__")), code.co_filename):  # It may be a decorator's.
            wrapped = (_attribute(cell, "cell_contents") for cell in cells.values())
            self._pending += [Slot(slot.name, each) for each in wrapped if isinstance(each, FunctionType | MethodType)]
            return
        names = _names_in(code)
        self._named |= names
        self._hold(Slot(function.__name__, vars(function)))
        self._pending.append(
            Slot(f"{function.__name__}.__defaults__", (function.__defaults__, function.__kwdefaults__))
        )
        for name, cell in cells.items():
            self._hold(Slot(name, cell), {"cell_contents"})
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if home is None or vars(home) is not function.__globals__:  # Code that `exec` ran.
            self._pending += [Slot(name, function.__globals__[name]) for name in names & function.__globals__.keys()]
            return
        self._hold(Slot("", home), names)
        for name in names:
            imported = function.__globals__.get(name)
            if type(imported) is ModuleType and self._is_own(imported.__name__):
                self._hold(Slot(name, imported), names)

    def _copy(self, slot: Slot) -> None:
        array = slot.value
        if isinstance(array, np.ndarray):
            if not array.flags.writeable or array.dtype.hasobject:
                return
        elif array.layout != torch.strided or array.is_meta or array.is_quantized or nn.parameter.is_lazy(array):
            return
        self.arrays.append(slot)
        if id(array) not in self._copies:
            memory = array.detach() if isinstance(array, Tensor) else array
            self._copies[id(array)] = slot, memory, memory.clone() if isinstance(memory, Tensor) else memory.copy()
