"""Branches on a size that depends on the data, as in `if len(boxes) == 0`. The trace takes the general branch.

That needs a proof. In a further trace, the function that has the branch is run along each of its paths, and each must
leave behind what the general one does at those sizes. Where that fails, it is tried for the function's caller, which
may treat both results alike.
"""

import copy
import dis
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch import SymBool, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtconv.errors import Error
from trtconv_torch.exporting import assertions, data_sizes, failures, places, reruns, short_cuts, statements
from trtconv_torch.exporting.flat import FlatModel
from trtconv_torch.exporting.normal_form import Tape, UnprovedError, seen
from trtconv_torch.internals import tracing
from trtconv_torch.internals.dispatch import pytree
from trtconv_torch.internals.hooks import Hook, Intercepted, hooked

_SOME = 16  # The general branch is the one that so many rows take.
_MOST_IN_A_CALL = 64  # Decisions. A loop that only such a test ends would not end.
_BUDGET = 20_000  # Operators, for the paths of one call.
_TOO_MANY = "its tests have too many combinations"
Site = tuple[CodeType, int]  # An instruction.


@dataclass(frozen=True)
class _Decision:
    site: Site
    place: places.Place
    callers: tuple[CodeType, ...]  # The functions of the model that are running, from the inside out.
    kind: str  # What it tests: a "size", the "values" of a mask, or the size that "squeeze" gets.


class _Finished(BaseException):
    """The trace has passed its last decision. The model's code must not catch it."""


@dataclass
class _Path:
    """Through one call. It takes the general branch at each decision, except at those with the numbers in `turns`."""

    turns: tuple[int, ...] = ()
    decisions: list[_Decision] = field(default_factory=list)
    answers: dict[sympy.Basic, bool] = field(default_factory=dict)
    flagged: set[Site] = field(default_factory=set)
    tape: Tape = field(default_factory=Tape)
    sizes: dict[sympy.Basic, SymInt] = field(default_factory=dict)  # Those that it has made, and so may fix.
    proved: FrameType | None = None  # The last call in it whose own decisions are proved.
    # Of each function, since the trace began. None once this path, or one around it, has left the general branch.
    calls: Counter[CodeType] | None = field(default_factory=Counter)

    def answer(self, condition: SymBool, general: bool, decision: _Decision) -> bool:
        asked = tracing.expression(condition)
        if asked in self.answers:
            return self.answers[asked]
        facts = _facts(asked if general else ~asked)
        if any(each.xreplace(facts) == sympy.sympify(not given) for each, given in self.answers.items()):
            return general  # An earlier answer rules out the other branch.
        turns = len(self.decisions) in self.turns
        self.decisions.append(decision)
        self.answers[asked] = general != turns
        self.calls = None if turns else self.calls
        for symbol, value in facts.items() if turns else ():
            if symbol in self.sizes:
                self.tape.facts[symbol] = int(value)
                tracing.require(self.sizes[symbol] == int(value))
        return general != turns


def _facts(general: sympy.Basic) -> dict[sympy.Basic, sympy.Integer]:
    """The sizes that have one value wherever the condition does not hold."""
    anything = dict.fromkeys(general.free_symbols, (0, None))

    def holds(symbol: sympy.Basic, least: int, most: int | None) -> bool:
        return tracing.holds_within(general, anything | {symbol: (least, most)})

    found = {}
    for symbol in tracing.data_symbols_in(general):
        if holds(symbol, 2, None) and (holds(symbol, 1, 1) or holds(symbol, 0, 0)):
            found[symbol] = sympy.Integer(not holds(symbol, 1, 1))
    return found


class DataBranches:
    """Follows the traces of one model.

    Attributes:
        flagged: Where the other branch raises, or `squeeze` changes the result. The graph refuses such an input.
    """

    def __init__(self, model: FlatModel) -> None:
        self._model = model
        self.flagged: set[Site] = set()
        self._decisions: list[_Decision] = []  # Of the last trace.
        self._expected: list[_Decision] | None = None  # Set in a trace that proves.
        self._watched: set[CodeType] = set()
        self._verdicts: dict[tuple[CodeType, int], str | None] = {}  # By a function's nth call, why it is not proved.
        self._reasons: dict[CodeType, str] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        self._decisions, self._open, self._paths = [], list[_Decision](), [_Path()]
        self._asked, self._depth = Counter[FrameType](), 0
        self._sizes: dict[sympy.Basic, Any] = {}
        with ExitStack() as undo:
            undo.callback(_current.reset, _current.set(self))
            undo.callback(self._asked.clear)
            undo.enter_context(hooked({Hook.SIZE_TRUTH: self._truth}))
            if self._expected is not None:
                undo.enter_context(hooked({Hook.OPERATOR: self._record}))
                undo.callback(sys.settrace, sys.gettrace())
                sys.settrace(self._on_call)
            try:
                yield
            except Exception as error:
                if self._decisions and _raising_code(error) is self._decisions[-1].site[0]:
                    raise _refusal(self._decisions[-1], "the general branch raises an error") from None
                raise

    def sites(self) -> list[Site]:
        """Of the last trace's decisions."""
        return [each.site for each in self._decisions]

    def prove(self, trace: Callable[[], Any]) -> None:
        """Of the last trace, which `trace` repeats. Raises an Error unless each decision is proved or flagged."""
        self._expected = pending = self._decisions
        self._verdicts.clear()
        try:
            while pending := [each for each in pending if each.site not in self.flagged]:
                if not (wanted := {code for each in pending if (code := self._next_function(each))}):
                    break
                self._watched |= wanted
                try:
                    trace()
                except _Finished:
                    pending = self._open
                if self.sites() != [each.site for each in self._expected]:
                    raise _refusal(self._expected[0], "the model takes other branches when it is traced again")
        finally:
            self._expected, self._watched = None, set()

    def _next_function(self, decision: _Decision) -> CodeType | None:
        found = next((code for code in decision.callers if code not in self._watched), None)
        if decision.kind == "squeeze" and (found is None or found is not decision.callers[0]):
            self.flagged.add(decision.site)
            return None
        reasons = [self._reasons[code] for code in decision.callers if code in self._reasons]
        if found is None or _TOO_MANY in reasons:
            raise _refusal(decision, reasons[-1] if reasons else "its function cannot be run again")
        return found

    def _truth(self, read: Intercepted, condition: SymBool) -> bool:
        frame: Any = read.caller
        frame = frame.f_back if frame.f_code is SymInt.__bool__.__code__ else frame
        if not places.is_users(frame.f_code.co_filename) or not is_open(condition):
            return bool(read(condition))
        wanted = assertions.satisfying(frame)
        return self.decide(condition, frame, "size") if wanted is None else wanted

    def decide(self, condition: SymBool, frame: FrameType, kind: str) -> bool:
        asked = tracing.expression(condition)
        general = bool(asked.subs(dict.fromkeys(asked.free_symbols, _SOME)))
        if short_cuts.has_short_cuts(frame) or (kind != "squeeze" and statements.guards_assertions(frame)):
            return general
        frames = list(_running(frame))
        place = places.of_stack(traceback.walk_stack(frame))
        callers = tuple(each.f_code for each in frames if reruns.can_rerun(each.f_code))
        decision, path = _Decision((frame.f_code, frame.f_lasti), place, callers, kind), self._paths[-1]
        self._asked[frame] += 1
        if statements.is_loop_test(frame) or self._asked[frame] > _MOST_IN_A_CALL:
            raise _refusal(decision, _TOO_MANY)
        is_proved, is_flagged = path.proved in frames, decision.site in self.flagged
        if is_flagged:
            path.flagged.add(decision.site)
        if is_flagged and kind != "squeeze":
            data_sizes.assume(condition if general else torch.sym_not(condition))
        if len(self._paths) > 1:
            return general if is_proved or is_flagged else path.answer(condition, general, decision)
        self._decisions.append(decision)
        self._open += [] if is_proved else [decision]
        if self._expected is not None and len(self._decisions) == len(self._expected):
            raise _Finished
        return general

    def _record(self, call: Intercepted, mode: Any, op: Any, early: bool, args: Any, kwargs: Any) -> Any:
        if self._depth:
            return call(mode, op, early, args, kwargs)
        path, is_rerun = self._paths[-1], len(self._paths) > 1
        arguments = seen(tracing.named_arguments(op, args, kwargs)) if is_rerun else {}
        self._depth += 1
        sys.settrace(None)  # It would double the time of PyTorch's own code.
        try:
            result = call(mode, op, early, args, kwargs)
        finally:
            self._depth -= 1
            sys.settrace(self._on_call)
        sizes, given = _symbols(result), _symbols((args, kwargs))
        self._sizes |= {key: size for key, size in (given | sizes).items() if not tracing.data_symbols(size)}
        if is_rerun:
            path.sizes |= {key: size for key, size in sizes.items() if key not in given and key not in self._sizes}
            path.tape.steps.append((op, arguments, seen(result)))
        return result

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> None:
        code, path = frame.f_code, self._paths[-1]
        if code not in self._watched or frame.f_back.f_code is reruns.Rerun.run.__code__:  # type: ignore[union-attr]
            return
        if path.calls is not None:
            path.calls[code] += 1
        if path.proved in list(_running(frame)):
            return
        key = code, path.calls[code] if path.calls else 0
        reason = self._verdicts[key] if key in self._verdicts else sys.call_tracing(self._objection, (frame,))
        if len(self._paths) == 1:
            self._verdicts[key] = reason
        if reason:
            self._reasons[code] = reason
        else:
            path.proved = frame

    def _objection(self, frame: FrameType) -> str | None:
        """Why the general path through this call is not known to be right at all sizes, if it is not."""
        sys.settrace(self._on_call)
        self._paths.append(_Path(calls=self._paths[-1].calls))
        try:
            rerun = reruns.Rerun(frame, self._sizes)
            is_model = frame.f_locals.get(frame.f_code.co_varnames[0] if frame.f_code.co_argcount else "")
            while not self._try_paths(rerun, by_value=is_model is self._model.model and len([*_running(frame)]) == 1):
                pass
        except UnprovedError as reason:
            return str(reason)
        except Exception as error:
            return f"a branch cannot be traced ({places.summary(error)})"
        finally:
            self._paths.pop()
            sys.settrace(self._on_call)
        return None

    def _try_paths(self, rerun: reruns.Rerun, by_value: bool) -> bool:
        """False if it has flagged a decision, which leaves other paths to try."""
        general = _Path()
        result = self._run(rerun, general)
        pending, cost = deque[tuple[int, ...]]((index,) for index in range(len(general.decisions))), 0
        while pending:
            path = _Path(pending.popleft())
            if cost + len(pending) * len(general.tape.steps) > _BUDGET:
                raise UnprovedError(_TOO_MANY)
            try:
                reruns.require_same(result, self._run(rerun, path), by_value)
                if not path.flagged <= general.flagged:
                    raise UnprovedError("the other branch has tests of its own")
            except Exception as error:
                turns = [path.decisions[index] for index in path.turns if index < len(path.decisions)]
                blamed = [each for each in turns if each.kind == "squeeze" or _raising_code(error) is each.site[0]]
                if not blamed or blamed[-1] not in general.decisions:
                    raise
                self.flagged.add(blamed[-1].site)
                return False
            cost += len(path.tape.steps) + 1
            pending += [(*path.turns, index) for index in range(path.turns[-1] + 1, len(path.decisions))]
        return True

    def _run(self, rerun: reruns.Rerun, path: _Path) -> reruns.Run:
        @contextmanager
        def on_path(tape: Tape, sizes: dict[sympy.Basic, SymInt]) -> Iterator[None]:
            path.tape, path.sizes, path.calls = tape, sizes, copy.copy(self._paths[-1].calls)
            self._paths.append(path)
            try:
                yield
            finally:
                self._paths.pop()

        return rerun.run(on_path)


_current: ContextVar[DataBranches] = ContextVar("data_branches")


def is_open(condition: Any) -> bool:
    """Whether it is on sizes that depend on the data, and on no others, and may be true or false."""
    symbols = tracing.data_symbols(condition) if isinstance(condition, SymBool) else []
    return (
        bool(symbols)
        and len(symbols) == len(tracing.expression(condition).free_symbols)
        and all((least := tracing.bounds(condition, each)[0]) is not None and least >= 0 for each in symbols)
        and not statically_known_true(condition)
        and not statically_known_true(torch.sym_not(condition))
    )


def squeezed(tensor: Tensor, axis: int) -> Tensor:
    """`squeeze` of an axis whose size depends on the data."""
    branches, frame, is_one = _current.get(), places.users_frame(sys._getframe()), tensor.shape[axis] == 1
    if not frame or not is_open(is_one) or short_cuts.has_short_cuts(frame):
        return data_sizes.unsqueezed(tensor, axis)
    if branches.decide(is_one, frame, "squeeze"):  # type: ignore[arg-type]
        return tensor.select(axis, 0)
    return data_sizes.unsqueezed(tensor, axis, is_proved=(frame.f_code, frame.f_lasti) not in branches.flagged)


def answer_on_mask(condition: Any) -> bool:
    """To a test of how many rows a mask selects."""
    frame = places.users_frame(sys._getframe())
    return _current.get().decide(condition, frame, "values") if frame and is_open(condition) else bool(condition)


def _running(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the model's code, from this one outwards, in the innermost run."""
    return places.model_frames(frame, reruns.Rerun.run.__code__)


def _symbols(values: Any) -> dict[sympy.Basic, SymInt]:
    leaves = pytree.tree_leaves(values)
    sizes = [size for leaf in leaves for size in (leaf.shape if isinstance(leaf, Tensor) else [leaf])]
    named = {tracing.expression(size): size for size in sizes if isinstance(size, SymInt)}
    return {symbol: size for symbol, size in named.items() if symbol.is_Symbol}


def _raising_code(error: BaseException) -> CodeType | None:
    """The function whose own `raise` made the error, if one did."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code if last else None
    return code if last and code and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS" else None


def _refusal(decision: _Decision, reason: str) -> Error:
    unproved = f"One branch cannot stand for both, since {reason}."
    if decision.kind == "values":
        return failures.on_value(str(decision.place), unproved)
    return failures.on_size(str(decision.place), unproved)
