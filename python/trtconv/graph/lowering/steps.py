"""Compiles element-wise nodes on integers to the steps of an IntegerProgram."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtconv.graph import edit
from trtconv.graph.kinds import INT32, INT64
from trtconv.operators.integers import IMMEDIATE, MOST_AXES, REGISTERS, Code, Step

_BOOL = ir.DataType.BOOL
_TYPES = (_BOOL, ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16, INT32, INT64)


@dataclass(frozen=True, eq=False)
class Term:
    """A step before it has registers."""

    code: Code
    operands: tuple["Operand", ...]


Operand = Term | int


def _term(code: Code) -> Callable[..., Term]:
    return lambda *operands: Term(code, operands)


def _folded(code: Code) -> Callable[..., Operand]:
    return lambda *operands: functools.reduce(_term(code), operands)


_add, _sub, _mul, _less, _equal = map(_term, (Code.ADD, Code.SUB, Code.MUL, Code.LESS, Code.EQUAL))
_MEANINGS: dict[str, Callable[..., Operand]] = {
    **{name: _folded(Code[name.upper()]) for name in ("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max")},
    **{prefix + name: _term(Code[name.upper()]) for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
    "Abs": lambda a: Term(Code.MAX, (a, _sub(0, a))),
    "BitwiseNot": lambda a: _sub(-1, a),
    "Cast": lambda a: a,
    "Clip": lambda a, low=-(2**63), high=2**63 - 1: Term(Code.MIN, (Term(Code.MAX, (a, low)), high)),
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _equal(_less(a, b), 0),
    "Identity": lambda a: a,
    "Less": _less,
    "LessOrEqual": lambda a, b: _equal(_less(b, a), 0),
    "Neg": lambda a: _sub(0, a),
    "Not": lambda a: _equal(a, 0),
    "Sign": lambda a: _sub(_less(0, a), _less(a, 0)),
    "Where": _term(Code.WHERE),
}
_MAY_OVERFLOW = ("Abs", "Add", "BitwiseNot", "Cast", "Div", "Mul", "Neg", "Pow", "Sub")


def is_arithmetic(node: ir.Node) -> bool:
    """Whether it is element-wise on integers."""
    return edit.is_op(node, *_MEANINGS) and all(x.dtype in _TYPES for x in (*edit.inputs_of(node), *node.outputs))


def is_step(node: ir.Node) -> bool:
    shapes = [value.shape for value in (*edit.inputs_of(node), *node.outputs)]
    return is_arithmetic(node) and all(shape is not None and len(shape) <= MOST_AXES for shape in shapes)


def term_of(node: ir.Node, operand: Callable[[ir.Value], Operand]) -> Operand:
    """Each number is held in 64 bits, with the value that it has in its own type."""
    given = [None if value is None else operand(value) for value in node.inputs]
    if node.op_type == "Clip" and len(given) > 1 and given[1] is None:
        given[1] = -(2**63)
    meaning = _term(Code.REM) if node.attributes.get_int("fmod") else _MEANINGS[node.op_type]
    result, dtype = meaning(*(each for each in given if each is not None)), node.outputs[0].dtype or INT64
    if dtype == INT64 or node.op_type not in _MAY_OVERFLOW:
        return result
    if dtype == _BOOL:
        return _equal(_equal(result, 0), 0)
    return Term(Code.WRAP, (result, dtype.bitwidth)) if dtype.is_signed() else Term(Code.AND, (result, int(dtype.max)))


def loaded(first_input: int, digits: int, bits: int) -> Operand:
    """From digits of so many bits with their signs, the lowest first."""
    parts = [Term(Code.LOAD, (number,)) for number in range(first_input, first_input + digits)]
    return functools.reduce(lambda upper, digit: _add(_mul(upper, 2**bits), digit), reversed(parts))


def halves(number: Operand) -> list[Operand]:
    """What is stored for `loaded` to read as two digits of 32 bits."""
    return [number, Term(Code.SHIFT_RIGHT, (_sub(number, Term(Code.WRAP, (number, 32))), 32))]


class OutOfRegistersError(Exception):
    def __init__(self, live: Sequence[Term]) -> None:
        self.live = live


def assemble(results: Sequence[Operand]) -> list[Step]:
    """A register is free again after its last reader."""
    ordered = _in_order([Term(Code.STORE, (result, number)) for number, result in enumerate(results)])
    last_reader = {operand: term for term in ordered for operand in term.operands if isinstance(operand, Term)}
    registers, steps = dict[Term, int](), list[Step]()
    for term in ordered:
        steps += _steps_of(term, registers, last_reader)
    return steps


def _steps_of(term: Term, registers: dict[Term, int], last_reader: Mapping[Term, Term]) -> list[Step]:
    """A step has one immediate number, so any other goes through a register first."""
    free = [number for number in range(REGISTERS) if number not in registers.values()]
    if len(free) < len(term.operands):
        raise OutOfRegistersError(list(registers))
    immediate, *others = [*dict.fromkeys(each for each in term.operands if isinstance(each, int))] or [0]
    held = dict(zip(others, free, strict=False))
    steps = [Step(Code.OR, register, (IMMEDIATE, IMMEDIATE), number) for number, register in held.items()]
    operands = [registers[each] if isinstance(each, Term) else held.get(each, IMMEDIATE) for each in term.operands]
    for done in [each for each in registers if last_reader[each] is term]:
        del registers[done]
    if term.code != Code.STORE:
        registers[term] = next(number for number in itertools.count() if number not in registers.values())
    return [*steps, Step(term.code, registers.get(term, 0), tuple(operands), immediate)]


def _in_order(stores: Sequence[Term]) -> list[Term]:
    """Depth first, so that few results wait."""
    ordered, pending = dict[Term, None](), list(reversed(stores))
    while pending:
        missing = [each for each in pending[-1].operands if isinstance(each, Term) and each not in ordered]
        if missing:
            pending.append(missing[0])
        else:
            ordered[pending.pop()] = None
    return list(ordered)
