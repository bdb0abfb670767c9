"""What the statement that a frame is running does, as its source says."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from types import FrameType

from trtconv_torch.exporting import places

# Functions and methods that show their arguments to a person, or raise an error with them.
_REPORTING = re.compile(
    r"(.*\.)?_*(p?print|warn|warning|log|debug|info|error|critical|exception|assert|check)(_[a-z]\w*)?|"
    r"(sys\.std(out|err)|tqdm)\.write|torch_compilable_check"
)


def module_source(frame: FrameType) -> ast.Module | None:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(16)
def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:  # The file has changed since it was imported.
        return None


@functools.lru_cache(1024)
def _at_line(tree: ast.Module, line: int) -> tuple[ast.AST, ast.stmt] | None:
    """The function and the one statement on a line. None if there are several, or the line also makes a name."""
    found = [
        (scope, node)
        for scope, node in _statements(tree, tree)
        if any(part.lineno <= line <= (part.end_lineno or 0) for part in _own_parts(node))
    ]
    if len(found) != 1 or any(isinstance(part, ast.NamedExpr) for part in ast.walk(found[0][1])):
        return None
    return found[0]


def _statements(node: ast.AST, scope: ast.AST) -> Iterator[tuple[ast.AST, ast.stmt]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield scope, child
        if not isinstance(child, ast.expr):
            yield from _statements(child, child if isinstance(child, ast.FunctionDef) else scope)


def _own_parts(node: ast.stmt) -> list[ast.stmt | ast.expr]:
    """A compound statement without its bodies."""
    if not hasattr(node, "body"):
        return [node]
    heads = [getattr(child, "context_expr", child) for child in ast.iter_child_nodes(node)]
    return [head for head in heads if isinstance(head, ast.expr)]


def _running(frame: FrameType) -> tuple[ast.AST, ast.stmt] | None:
    """A lambda's result goes to its caller, whatever statement it was written in."""
    tree = module_source(frame)
    return _at_line(tree, frame.f_lineno) if tree and frame.f_code.co_name != "<lambda>" else None


def running_assertion(frame: FrameType) -> ast.Assert | None:
    found = _running(frame)
    return found[1] if found and isinstance(found[1], ast.Assert) else None


def is_loop_test(frame: FrameType) -> bool:
    found = _running(frame)
    return bool(found and isinstance(found[1], ast.While))


def guards_assertions(frame: FrameType) -> bool:
    """Whether it is an `if` that calls nothing but `len`, and only decides whether assertions run."""
    found = _running(frame)
    if not found or not isinstance(node := found[1], ast.If):
        return False
    called = {ast.unparse(part.func) for part in ast.walk(node.test) if isinstance(part, ast.Call)}
    return called <= {"len"} and all(isinstance(part, ast.Assert) for part in (*node.body, *node.orelse))


def expects_type_error(frame: FrameType) -> bool:
    """Whether the statement is tried with a handler for TypeError alone."""
    tree = module_source(frame)
    return tree is not None and frame.f_lineno in _lines_before_type_error(tree)


@functools.lru_cache(16)
def _lines_before_type_error(tree: ast.Module) -> set[int]:
    return {
        line
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and [getattr(each.type, "id", "") for each in node.handlers] == ["TypeError"]
        for line in range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
    }


def makes_message(frame: FrameType) -> bool:
    """Whether all that the statement computes is printed, logged or raised, at once or through local variables."""
    found = _running(frame)
    if found and isinstance(found[1], ast.Raise) and any(map(_reads_errors, places.model_frames(frame))):
        return False
    return bool(found and _is_message(*found, frozenset()))


def keeps_result(frame: FrameType) -> bool:
    """Whether the statement is known to use what it computes for more than a message."""
    found = _running(frame)
    return bool(found and not isinstance(found[1], ast.Expr) and not makes_message(frame))


def _reads_errors(frame: FrameType) -> bool:
    """Whether the statement is tried with a handler that does more with the error than to report it."""
    tree = module_source(frame)
    return any(
        _reads(reader, handler.name) and not _is_message(scope, reader, frozenset())
        for scope, node in (_statements(tree, tree) if tree else ())
        if isinstance(node, ast.Try) and node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
        for handler in node.handlers
        if handler.name
        for _, reader in _statements(handler, scope)
    )


def _is_message(scope: ast.AST, node: ast.stmt, assumed: frozenset[str]) -> bool:
    match node:
        case ast.Raise() | ast.Assert():
            return True
        case ast.Expr(value=ast.Call(func=function)):
            return bool(_REPORTING.fullmatch(ast.unparse(function)))
        case ast.If(body=body, orelse=other):
            return all(isinstance(part, ast.Expr) and _is_message(scope, part, assumed) for part in (*body, *other))
        case (
            ast.Assign(targets=[ast.Name(id=name)])
            | ast.AugAssign(target=ast.Name(id=name))
            | ast.AnnAssign(target=ast.Name(id=name))
        ) if isinstance(scope, ast.FunctionDef):
            readers = [reader for _, reader in _statements(scope, scope) if _reads(reader, name)]
            shown = (_is_message(scope, reader, assumed | {name}) for reader in readers)
            return name in assumed or (bool(readers) and all(shown))
    return False


def _reads(node: ast.stmt, name: str) -> bool:
    if isinstance(node, ast.Global | ast.Nonlocal):
        return name in node.names
    parts = (inner for part in _own_parts(node) for inner in ast.walk(part))
    return any(isinstance(part, ast.Name) and part.id == name and isinstance(part.ctx, ast.Load) for part in parts)
