"""What stands in for what. The modules beside this one fill these in.

A name only says where to look. What is found under it is replaced if `versions.py` knows its code, and is otherwise run
as it is written. Only a compiled function, which has no code to read, is known by its name and its arguments.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from trtconv_torch.recognisers.replacement import Function, always, never


@dataclasses.dataclass(frozen=True)
class Entry:
    """A stand-in. `applies` and `fault` are as in `Replacement`.

    Attributes:
        words: The attributes that mark a layer, or words in the names of an autograd function's parameters.
        argument_methods: Methods that the original calls on its arguments, and which must be known too.
        accelerates: False where there is no kernel of ours to gain, and the original only cannot be traced.
        has_gradient: Whether the original of an autograd function has the stand-in's. If not, its `backward` stays.
        describes: Takes an autograd function's class, and tells it from a namesake with other results.
        entries: As in `Replacement`.
    """

    stand_in: Function
    words: tuple[str, ...] = ()
    applies: Callable[..., bool] = always
    fault: Callable[..., str | None] = never
    argument_methods: tuple[str, ...] = ()
    accelerates: bool = True
    has_gradient: bool = True
    describes: Callable[..., bool] = always
    entries: tuple[str, ...] = ()


# By a class's name and a method's.
METHODS: dict[str, dict[str, Entry]] = defaultdict(dict)
# By an autograd function's class.
FUNCTIONS: dict[str, list[Entry]] = defaultdict(list)
# By a name in the module of a layer's class.
GLOBALS: dict[str, Entry] = {}
# Modules that are searched for those names too, since models call their functions through them.
LIBRARIES = ("spconv.pytorch.functional", "pcdet.ops.iou3d_nms.iou3d_nms_utils", "mmcv.ops", "torchvision.ops.boxes")
# By their modules, functions that are searched for calls of an extension, as each layer's `forward` is.
CALLERS = {"mmcv.ops.nms": "nms_rotated"}
# By the name of an extension's function: a stand-in for each list of arguments that goes by this name.
COMPILED: dict[str, list[Entry]] = defaultdict(list)


class Note(UserWarning):
    """What a stand-in tells the user about its layer. The exporter adds which layer that is."""


def _adding(table: dict[str, list[Entry]], names: tuple[str, ...], **options: Any) -> Callable[[Function], Function]:
    def register(stand_in: Function) -> Function:
        for name in names:
            table[name].append(Entry(stand_in, **options))
        return stand_in

    return register


def function(parameters: str, *class_names: str, **options: Any) -> Callable[[Function], Function]:
    return _adding(FUNCTIONS, class_names, words=tuple(parameters.split(",")), **options)


def compiled(*names: str, **options: Any) -> Callable[[Function], Function]:
    """The stand-in has the extension's parameters. One named `output` is filled with what the stand-in returns.

    A name that many functions have is given with the extension's, as "extension.function".
    """
    return _adding(COMPILED, names, **options)


def named(name: str, **options: Any) -> Callable[[Function], Function]:
    def register(stand_in: Function) -> Function:
        GLOBALS[name] = Entry(stand_in, **options)
        return stand_in

    return register


def method(name: str, *attributes: str, **options: Any) -> Callable[[Function], Function]:
    """`name` is "Class.method"."""

    def register(stand_in: Function) -> Function:
        class_name, attribute = name.split(".")
        METHODS[class_name][attribute] = Entry(stand_in, attributes, **options)
        return stand_in

    return register
