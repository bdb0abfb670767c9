"""What stands in for what during an export. The modules beside this one fill these in."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

# By a layer's class: the attributes that mark it, and its forward.
LAYERS: dict[str, tuple[tuple[str, ...], Function]] = {}
# By an autograd function's class: words in the names of its parameters, and what takes those arguments.
FUNCTIONS: dict[str, list[tuple[tuple[str, ...], Function]]] = defaultdict(list)
# By a name in the module of a layer's class: what makes its stand-in from the original.
GLOBALS: dict[str, Callable[[Any], Any]] = {}
# Modules that are searched for those names too, since models call their functions through them.
LIBRARIES = ("spconv.pytorch.functional", "tvdcn", "tvdcn.ops")
# By any other class: its methods.
METHODS: dict[str, dict[str, Function | property]] = {}
# Layers whose stand-ins leave out what they do in training.
FOR_INFERENCE = ("Gumbel", "SparseConv2d")
# By a replaced name: whether the original is known to be wrong on a call's arguments, so that it is no reference.
FAULTY: dict[str, Callable[..., bool]] = {}


class Note(UserWarning):
    """What a stand-in tells the user about its layer. The exporter adds which layer that is."""


def function(parameters: str, *class_names: str) -> Callable[[Function], Function]:
    def register(forward: Function) -> Function:
        for name in class_names:
            FUNCTIONS[name].append((tuple(parameters.split(",")), forward))
        return forward

    return register


def layer(class_name: str, *attributes: str) -> Callable[[Function], Function]:
    def register(forward: Function) -> Function:
        LAYERS[class_name] = attributes, forward
        return forward

    return register
