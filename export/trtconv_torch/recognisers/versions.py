"""Tells whether a function is one that a stand-in was written for: its code, and that of all it calls, must be known.

`versions.txt` lists the known code by digests of its syntax tree. Layout, comments, docstrings, annotations and the
texts of errors do not count. To print a file's lines for that list:

    python -m trtconv_torch.recognisers.versions FILE
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trtconv_torch.recognisers import bytecode
from trtconv_torch.recognisers.replacement import unpatched

_IGNORED_FIELDS = {"ctx", "kind", "annotation", "returns", "type_comment", "msg"}
_BINDINGS = {"staticmethod", "classmethod", "property"}
# Packages whose decorators the known code has.
_DECORATING = {"torch", "mmcv", "mmengine", "numba", "spconv", "functools"}
# What the known code calls its extensions, and its helpers that only serve those, log or time.
_OPAQUE = {"ext_module", "ext", "_C", "_backend", "deform_conv_ext", "sparse_conv", "sparse_conv_ext"}
_OPAQUE |= {"MSDA", "DCNv3", "D3D", "tv", "HashTable", "to_stride"}
_OPAQUE |= {"iou3d_nms_cuda", "bev_pool_ext", "hard_voxelize", "dynamic_voxelize", "deformable_aggregation_ext"}
_OPAQUE |= {"bev_pool_v2_ext", "get_root_logger", "spconv_save_debug_data", "CUDAKernelTimer", "nullcontext"}
_OPAQUE |= {"Dict", "torch_scatter"}  # What Point Transformer V3 takes from other packages.
# By the names under which the known code imports them, the functions' own.
_IMPORTED_AS = {"z_order_encode_": "xyz2key", "hilbert_encode_": "encode"}
# spconv's functions that choose a kernel and launch it. What they call is not followed.
_LAUNCHERS = ("get_indice_pairs", "indice_", "fused_indice_", "implicit_gemm", "global_pool_", "maximum_value_")


@dataclasses.dataclass
class Definition:
    name: str  # With its class's, if it is a method.
    node: ast.FunctionDef

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(_normalised(self.node)).encode()).hexdigest()[:16]


def _normalised(node: Any) -> Any:
    """The same in every version of Python, unlike `ast.dump`."""
    if isinstance(node, list):
        return [part for part in map(_normalised, node) if part is not None]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return None
    if isinstance(node, ast.Raise | ast.Constant):
        return "raise" if isinstance(node, ast.Raise) else ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty texts to these.
        return _normalised([part for part in node.values if getattr(part, "value", None) != ""])
    fields = {name: _normalised(value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    return type(node).__name__, sorted((name, value) for name, value in fields.items() if value not in (None, []))


def definitions(source: str) -> dict[int, Definition]:
    """By their first lines."""
    found = {}
    for parent in ast.walk(ast.parse(source)):
        prefix = f"{parent.name}." if isinstance(parent, ast.ClassDef) else ""
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef):
                first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                found[first_line] = Definition(prefix + node.name, node)
    return found


@functools.cache
def known_digests() -> set[tuple[str, str]]:
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return {(name, digest) for name, digest, *_ in (line.split() for line in lines if line and line[0] != "#")}


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    constants = [_behaviour(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


@functools.lru_cache(maxsize=64)
def _read(source: str) -> tuple[dict[int, Definition], list[CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of the file's syntax. Its import has shown them.
            return definitions(source), list(bytecode.nested(compile(source, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return {}, []


def definition_of(code: CodeType) -> Definition | None:
    """None without its source, or if the file no longer holds the code that runs."""
    found, compiled = _read("".join(linecache.getlines(code.co_filename)))
    twins = (each for each in compiled if each.co_firstlineno == code.co_firstlineno)
    return found.get(code.co_firstlineno) if _behaviour(code) in map(_behaviour, twins) else None


def is_known(code: CodeType) -> bool:
    """By its own text, whatever it calls."""
    return (found := definition_of(code)) is not None and (found.name, found.digest) in known_digests()


def unknown_part(function: Any, name: str, instance: Any = None, *, gradients: bool = False) -> str | None:
    """The name of the first function that is not known, among this one and those that it calls, if there is one.

    Args:
        name: What the function must be, as "function" or "Class.method".
        instance: A method's `self`, whose class may override what the method calls.
        gradients: Whether the `backward` of an autograd function counts too.
    """
    function = unpatched(function)
    return None if bytecode.is_stub(function) else _Walk(gradients).unknown_part(function, name, instance)


class _Walk:
    def __init__(self, gradients: bool) -> None:
        self._methods = ("forward", "backward") if gradients else ("forward",)
        self._seen: set[tuple[Any, str]] = set()

    def unknown_part(self, function: Any, name: str, instance: Any = None, follow: bool = True) -> str | None:
        wrappers = []
        while "__wrapped__" in getattr(function, "__dict__", ()):
            wrappers.append(bytecode.package_of(function if type(function) is FunctionType else type(function)))
            function = function.__wrapped__
        found = definition_of(function.__code__) if type(function) is FunctionType else None
        if found is None or name not in (found.name, found.node.name) or not _DECORATING.issuperset(wrappers):
            return name
        decorators = [each for each in found.node.decorator_list if getattr(each, "id", "") not in _BINDINGS]
        if (found.name, found.digest) not in known_digests() or len(wrappers) > len(decorators):
            return found.name
        if not follow or (function, name) in self._seen:
            return None
        self._seen.add((function, name))
        parts = (part for each in bytecode.references(function, instance) for part in self._called(each))
        return next(filter(None, parts), None)

    def _called(self, reference: bytecode.Reference) -> Iterator[str | None]:
        if _OPAQUE.intersection(reference.names):
            return
        (function, instance), name = bytecode.split_method(reference.value), reference.name
        home = reference.values[-2] if len(reference.values) > 1 else None
        if (kind := bytecode.applied(reference.value)) and not bytecode.is_foreign(function):
            for method in self._methods:
                if not bytecode.is_stub(part := unpatched(getattr(kind, method))):
                    yield self.unknown_part(part, f"{kind.__name__}.{method}")
        elif isinstance(function, type):
            if bytecode.is_foreign(start := inspect.getattr_static(function, "__init__")):
                yield self.unknown_part(start, f"{function.__name__ if name == 'cls' else name}.__init__")
        elif type(function) is FunctionType and isinstance(home, ModuleType) and name.startswith(_LAUNCHERS):
            # One that was put there from elsewhere takes the extension's place, and is known as that is: by its name.
            if function.__globals__ is vars(home):
                yield self.unknown_part(function, name, follow=False)
        elif bytecode.is_foreign(function) or bytecode.is_foreign(getattr(function, "__wrapped__", None)):
            yield self.unknown_part(function, _IMPORTED_AS.get(name, name), instance)
        elif isinstance(function, functools.partial) and bytecode.is_foreign(function.func):
            yield name
        elif home is None and callable(function) and bytecode.package_of(function) == "torch":
            yield None if getattr(function, "__name__", name) == name else name


if __name__ == "__main__":
    for _each in definitions(Path(sys.argv[1]).read_text()).values():
        print(_each.name, _each.digest)
