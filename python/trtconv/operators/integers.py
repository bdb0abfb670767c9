"""Integer arithmetic in 64 bits on tensors of 32, for every TensorRT."""

import enum
from typing import NamedTuple

from trtconv.operators.shapes import differ, require, require_rank, require_shape, show
from trtconv.operators.spec import Arguments, Operator, Port, Resolution, Role

REGISTERS, MOST_INPUTS, MOST_AXES = 32, 12, 7
IMMEDIATE = REGISTERS  # As an operand: the step's own number.
INPUTS = tuple(f"input_{number}" for number in range(MOST_INPUTS))


class Code(enum.IntEnum):
    """What a step makes of its operands a, b and c. Results wrap at 64 bits."""

    LOAD = 0  # Input number a.
    STORE = 1  # Writes the lower half of a to result number b, and no register.
    ADD = 2
    SUB = 3
    MUL = 4
    DIV = 5  # Towards zero, and 0 if b is 0.
    REM = 6  # What DIV leaves.
    MOD = 7  # The same with the sign of b.
    POW = 8
    AND = 9
    OR = 10
    XOR = 11
    MIN = 12
    MAX = 13
    LESS = 14
    EQUAL = 15
    WHERE = 16  # b if a is not 0, and else c.
    SHIFT_RIGHT = 17  # By b modulo 64, keeping the sign.
    WRAP = 18  # The lower b bits as a number with a sign.


class Step(NamedTuple):
    code: int
    target: int  # A register. All begin as 0.
    operands: tuple[int, ...]  # Registers, or IMMEDIATE.
    immediate: int = 0

    def words(self) -> list[int]:
        """A row of `steps`."""
        operands = int.from_bytes(bytes(self.operands), "little")
        return [self.code | self.target << 8, operands, (self.immediate + 2**31) % 2**32 - 2**31, self.immediate >> 32]

    @classmethod
    def of(cls, words: list[int]) -> "Step":
        operands = tuple(words[1] >> shift & 0xFF for shift in (0, 8, 16))
        return cls(words[0] & 0xFF, (words[0] >> 8) % REGISTERS, operands, words[3] << 32 | words[2] % 2**32)


def _resolve_integer_program(a: Arguments) -> Resolution:
    require_rank("steps", a.steps, 2)
    require_shape("steps", a.steps, (a.steps[0], 4))
    require(a.results >= 1 and len(a.input_0) <= MOST_AXES, f"it needs a result, and has at most {MOST_AXES} axes")
    for name in INPUTS:
        shape = getattr(a, name) or ()
        pairs = zip(shape[::-1], a.input_0[::-1], strict=False)
        require(
            len(shape) <= len(a.input_0) and not any(differ(own, whole) and own != 1 for own, whole in pairs),
            f"{name} has shape {show(shape)}, which does not broadcast to {show(a.input_0)}",
        )
    return [(a.results, *a.input_0)], {}, None


# Runs the steps for each element of the first input, to whose shape the others broadcast.
INTEGER_PROGRAM = Operator(
    "integer_program",
    (Port("steps", Role.INDICES), *(Port(name, Role.INDICES, optional=name != INPUTS[0]) for name in INPUTS)),
    (Port("output", Role.INDICES),),
    {"results": 1},
    _resolve_integer_program,
)
