"""Each step of an integer program, against Python's integers."""

import operator

import pytest
import torch

from tests.operators.test_rows import run
from trtconv.operators.integers import IMMEDIATE, Code, Step

EDGES = [0, 1, -1, 2, -2, 3, 7, -8, 63, 64, 2**31, -(2**31), 2**32 + 5, 2**40, -(3**30), 2**63 - 1, -(2**63)]


def wrapped(number, bits=64):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


MEANINGS = {
    Code.ADD: operator.add,
    Code.SUB: operator.sub,
    Code.MUL: operator.mul,
    Code.DIV: quotient,
    Code.REM: lambda a, b: a - quotient(a, b) * b,
    Code.MOD: lambda a, b: a % b if b else a,
    Code.POW: lambda a, b: pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0,
    Code.AND: operator.and_,
    Code.OR: operator.or_,
    Code.XOR: operator.xor,
    Code.MIN: min,
    Code.MAX: max,
    Code.LESS: operator.lt,
    Code.EQUAL: operator.eq,
    Code.WHERE: lambda a, b: b if a else -(2**35) - 1,
    Code.SHIFT_RIGHT: lambda a, b: a >> b % 64,
    Code.WRAP: lambda a, b: wrapped(a, b % 64 or 64),
}


def joining(target, first_input):
    return [
        Step(Code.LOAD, target, (IMMEDIATE,), first_input),
        Step(Code.AND, target, (target, IMMEDIATE), 2**32 - 1),
        Step(Code.LOAD, 31, (IMMEDIATE,), first_input + 1),
        Step(Code.MUL, 31, (31, IMMEDIATE), 2**32),
        Step(Code.OR, target, (target, 31)),
    ]


@pytest.mark.parametrize("code", MEANINGS, ids=lambda code: code.name)
def test_a_step_is_exact_in_64_bits(code, device):
    numbers = torch.tensor(EDGES)
    steps = [
        *joining(0, 0),
        *joining(1, 2),
        Step(code, 2, (0, 1, IMMEDIATE), -(2**35) - 1),
        Step(Code.STORE, 0, (2, IMMEDIATE), 0),
        Step(Code.SHIFT_RIGHT, 2, (2, IMMEDIATE), 32),
        Step(Code.STORE, 0, (2, IMMEDIATE), 1),
    ]
    program = torch.tensor([step.words() for step in steps], dtype=torch.int32)
    inputs = numbers[:, None].expand(-1, len(EDGES)), numbers[:, None] >> 32, numbers, numbers[None] >> 32
    low, high = run(torch.ops.trtconv.integer_program, device, program, *(x.int() for x in inputs), results=2).long()
    assert (high << 32 | low % 2**32).tolist() == [[wrapped(MEANINGS[code](a, b)) for b in EDGES] for a in EDGES]
