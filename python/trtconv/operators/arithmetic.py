"""The plugins that stand for chains of standard nodes, which TensorRT would run in several passes."""

import enum

from trtconv.operators.spec import Operator, Port, Role

MOST_SOURCES = 4
NO_SOURCE = -1  # The step's operand is its constant.


class Operation(enum.IntEnum):
    """What a step makes of a channel's number x, and of its operand y. Engines store these numbers."""

    KEEP = 0  # x
    LOAD = 1  # y
    ADD = 2
    SUB = 3  # x - y
    SUB_FROM = 4  # y - x
    MUL = 5
    DIV = 6  # x / y
    DIV_INTO = 7  # y / x
    MAX = 8
    MIN = 9
    TANH = 10
    SIGMOID = 11
    EXP = 12
    ABS = 13


# `steps` is [step, channel, (operation, source, source's channel)], and `constants` is [step, channel].
CHANNEL_ARITHMETIC = Operator(
    "channel_arithmetic",
    (
        Port("steps", Role.INDICES),
        Port("constants", Role.FLOATS),
        *(Port(f"source{number}", Role.POSITIONS, optional=number > 0) for number in range(MOST_SOURCES)),
    ),
    (Port("output", Role.FLOATS),),
    {},
)

# Over the last axis of `input` + `residual`.
LAYER_NORM = Operator(
    "layer_norm",
    (
        Port("input", Role.FEATURES, channels_first=False),
        Port("scale", Role.FLOATS),
        Port("bias", Role.FLOATS, optional=True),
        Port("residual", Role.FEATURES, optional=True, channels_first=False),
    ),
    (Port("output", Role.FEATURES, channels_first=False),),
    {"epsilon": 1e-5},
)

MOST_MAPS = 6
# The pixels of several maps, one map after the other, as [batch, token, channel].
MAP_TOKENS = Operator(
    "map_tokens",
    tuple(Port(f"map{number}", Role.FEATURES, optional=number > 0) for number in range(MOST_MAPS)),
    (Port("tokens", Role.FEATURES, channels_first=False),),
    {},
)
