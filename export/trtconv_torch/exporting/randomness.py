"""Random numbers. PyTorch's become nodes, and the check gives both sides the same ones. Others would be frozen."""

import contextlib
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit
from trtconv_torch.exporting import decompositions, differences, eager, places
from trtconv_torch.exporting.decompositions.writing import aten, operator_named
from trtconv_torch.internals.dispatch import DispatchMode

_PERIOD = 1021  # A prime, so that the rows of a tensor get different numbers.
_UNIFORM = np.random.default_rng(0).random(_PERIOD, np.float32)
_NORMAL = np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
_NODES = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
_SOURCES = {aten.rand: _UNIFORM, aten.rand_like: _UNIFORM, aten.randn: _NORMAL, aten.randn_like: _NORMAL}
_OF_IN_PLACE = {"bernoulli_": "bernoulli.p", "normal_": "normal_functional"}
_ALL_ONES = 0x12DD9BB3  # The word of a Mersenne Twister's state that it puts out as 2**32 - 1.
_WORDS = 624


def draws_numbers(graph: ir.Model) -> bool:
    return any(edit.walk(graph, *_NODES))


def with_fixed_draws(graph: ir.Model) -> ir.Model:
    """A copy that draws what `Draws` does."""
    for node in edit.walk(graph := graph.clone(), *_NODES):
        emit, given = edit.Emitter(node), edit.attributes_of(node)
        shape = emit("Shape", node.inputs[0]) if node.inputs else emit.constant(given["shape"], ir.DataType.INT64)
        cells = emit("Mod", emit("Range", 0, emit("ReduceProd", shape, keepdims=0), 1), _PERIOD)
        if "Normal" in node.op_type:
            table = _NORMAL * given.get("scale", 1) + given.get("mean", 0)
        else:
            table = _UNIFORM * (given.get("high", 1) - given.get("low", 0)) + given.get("low", 0)
        numbers = emit("Reshape", emit("Gather", table, cells), shape, allowzero=1)
        edit.substitute(node.outputs[0], emit.cast(numbers, node.outputs[0].dtype or ir.DataType.FLOAT))
    canonicalize.finish(graph)
    return graph


class Draws(DispatchMode):
    """Computes each random operator as the file does, and takes each element's number from a table.

    Attributes:
        seeded: Where the model first drew numbers from a seed of its own, which it would get again in each call.
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps = decompositions.amend({})
        self.seeded: places.Place | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None or torch.initial_seed() < eager.FIRST_SEED:
            self.seeded = self.seeded or places.of_stack(traceback.walk_stack(sys._getframe()))
        if (table := _SOURCES.get(func.overloadpacket)) is not None:
            result = func(*args, **kwargs)
            return result.copy_(torch.from_numpy(table)[torch.arange(result.numel()) % _PERIOD].view(result.shape))
        name = func.overloadpacket.__name__
        args = (*args, 0.5)[:2] if name == "bernoulli_" else args  # Its default is left out.
        steps = self._steps.get(operator_named(_OF_IN_PLACE.get(name, name[:-1])) if name.endswith("_") else func)
        with self:
            result = steps(*args, **kwargs) if steps else NotImplemented
        if result is NotImplemented:
            return func(*args, **kwargs)
        return args[0].copy_(result) if name.endswith("_") else result


def refuse_seeded(draws: Draws) -> None:
    if draws.seeded is not None:
        raise Error(
            f"the model draws random numbers from a seed of its own, and an engine would draw others.{draws.seeded}\n"
            "Draw them once and keep them in a buffer, or pass them in."
        )


def python_states() -> tuple[Any, ...]:
    """Of the global generators of `random` and NumPy."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), words.tobytes(), *rest  # type: ignore[attr-defined]


def refuse_frozen_draws(run: Callable[[], Sequence[Tensor]]) -> None:
    """For a model that draws from those. Many do so only to decide on a step of training, which changes nothing."""
    usual = run()
    for word, count in ((0, 0), (0, _WORDS // 2), (_ALL_ONES, _WORDS // 2)):
        with _drawing(word, count):
            other = run()
        if len(other) != len(usual) or not all(map(differences.agree, other, usual)):
            raise Error(
                "the model's result depends on numbers from `random` or `numpy.random`, and the file would repeat one "
                "draw for ever. Draw them with PyTorch, as in `torch.rand(())`, or pass them in."
            )


@contextlib.contextmanager
def _drawing(word: int, count: int) -> Iterator[None]:
    """Inside, so many first draws are the least or the largest, at which a rare branch is taken too."""
    states = random.getstate(), np.random.get_state()
    words = [word] * count + np.random.default_rng(0).integers(2**32, size=_WORDS - count).tolist()
    random.setstate((states[0][0], (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
