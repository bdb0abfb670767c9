"""Programs of integer steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from trtconv.operators.integers import INPUTS, REGISTERS, Code, Step
from trtconv.operators.spec import Arguments


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """A CPU stops at a division by zero, and at one of the least number by -1."""
    is_plain = (b != 0) & (b != -1)
    return torch.where(is_plain, a.div(torch.where(is_plain, b, 1), rounding_mode="trunc"), a * b)


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    rest = a - _quotient(a, b) * b
    return rest + b * ((rest != 0) & ((rest < 0) != (b < 0)))


_BINARY: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    Code.ADD: torch.add,
    Code.SUB: torch.sub,
    Code.MUL: torch.mul,
    Code.DIV: _quotient,
    Code.REM: lambda a, b: a - _quotient(a, b) * b,
    Code.MOD: _modulo,
    Code.POW: torch.pow,
    Code.AND: torch.bitwise_and,
    Code.OR: torch.bitwise_or,
    Code.XOR: torch.bitwise_xor,
    Code.MIN: torch.minimum,
    Code.MAX: torch.maximum,
    Code.LESS: lambda a, b: (a < b).long(),
    Code.EQUAL: lambda a, b: (a == b).long(),
    Code.SHIFT_RIGHT: lambda a, b: a >> (b & 63),
    Code.WRAP: lambda a, b: a << (-b & 63) >> (-b & 63),
}


def integer_program(a: Arguments) -> Tensor:
    """An unknown code, or an input that is not there, gives 0."""
    zero = torch.zeros_like(a.input_0, dtype=torch.long)
    inputs = [(number, given) for number, name in enumerate(INPUTS) if (given := getattr(a, name)) is not None]
    registers, results = [zero] * REGISTERS, [zero] * a.results
    for step in map(Step.of, a.steps.tolist()):
        x, y, z = (registers[each] if each < REGISTERS else zero + step.immediate for each in step.operands)
        if step.code == Code.STORE:
            results = [torch.where(y == number, x, result) for number, result in enumerate(results)]
        elif step.code == Code.LOAD:
            registers[step.target] = sum((given * (x == number) for number, given in inputs), zero)
        elif step.code == Code.WHERE:
            registers[step.target] = torch.where(x != 0, y, z)
        else:
            registers[step.target] = _BINARY[step.code](x, y) if step.code in _BINARY else zero
    return torch.stack(results).int()
