"""What a patch puts in the place of a function of another library."""

import dataclasses
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Patch = tuple[Any, str, Any]  # An object, an attribute, and the attribute's new value.
_MARK = "trtconv_replacement"


def always(*_: Any, **__: Any) -> bool:
    return True


def never(*_: Any, **__: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Each of the functions takes a call's arguments.

    Attributes:
        name: What the report calls the original.
        applies: Whether the stand-in takes this call. Otherwise `as_written` does, which by default is the original.
        fault: Why the original's result would be no reference, if so.
        output: The argument into which the original writes its result, if it returns none.
        binding: `staticmethod`, `classmethod` or `property`, if the original is one.
        entries: For a function that changes a dict in place, and returns a dict or nothing: the keys of its results.
    """

    name: str
    original: Function
    stand_in: Function
    applies: Callable[..., bool] = always
    as_written: Function | None = None
    fault: Callable[..., str | None] = never
    output: Function = never
    binding: Any = None
    is_registered: bool = False
    entries: tuple[str, ...] = ()

    def value(self) -> Any:
        """For the patch."""
        applies, stand_in, as_written = self.applies, self.stand_in, self.as_written or self.original

        def call(*args: Any, **kwargs: Any) -> Any:
            return (stand_in if applies(*args, **kwargs) else as_written)(*args, **kwargs)

        vars(call).update({_MARK: self, "__wrapped__": self.original})  # PyTorch reads a forward's signature.
        return self.binding(call) if self.binding else call


def replacement_in(value: Any) -> Replacement | None:
    found = getattr(_unbound(value), _MARK, None)
    return found if isinstance(found, Replacement) else None


def binding_of(value: Any) -> Any:
    return next((kind for kind in (staticmethod, classmethod, property) if isinstance(value, kind)), None)


def unpatched(value: Any) -> Any:
    """The library's own function, without its binding, also where a model is exported inside `accelerate`."""
    while replacement := replacement_in(value):
        value = replacement.original
    return _unbound(value)


def _unbound(value: Any) -> Any:
    return value.fget if isinstance(value, property) else value.__func__ if binding_of(value) else value
