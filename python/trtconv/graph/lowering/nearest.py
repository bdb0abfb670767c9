"""A nearest resize between the levels of a dynamic pyramid, on an axis that may be very long.

Export leaves it a Resize node, since no cell lies on a border. On a long axis some lie so near one that FP32 rounds
them across, and each runtime rounds in its own way. There it becomes a Gather with PyTorch's arithmetic.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import sympy

from trtconv import limits
from trtconv.graph import canonicalize, edit, inference
from trtconv.graph.folding.sizes import Sizes
from trtconv.graph.kinds import FLOAT, INT64
from trtconv.graph.lowering.site import Site
from trtconv.graph.rows import ranges
from trtconv.limits import Limit
from trtconv.operators.shapes import Dim, is_named, unknown
from trtconv.signature import Profile

_LONGEST_EXACT = 4096
_AS_EXPORTED = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


class _Lengths(Sizes):
    """Also through a strided layer's `(n - 1) // 2`, since an input without elements has no cell to get wrong."""

    def _listed(self, node: ir.Node, index: int) -> list[Dim] | None:
        """A resize has no result for a negative size."""
        entries = self.entries(edit.input_at(node, index)) if node.op_type == "Resize" else None
        return super()._listed(node, index) if entries is None else list(entries.flat)

    def _follow_entries(self, node: ir.Node) -> None:
        super()._follow_entries(node)
        if not edit.is_op(node, "Div", "Mod") or node.attributes.get_int("fmod") or node.inputs[0] not in self._entries:
            return
        top, bottom = self._entries[node.inputs[0]], edit.constant(node.inputs[1])
        if bottom is None or (top.size, bottom.size) != (1, 1) or (divisor := int(bottom.item())) <= 0:
            return
        size = sympy.S(top.item())
        least = ranges.of_size(size, lambda part: ranges.between(1, sympy.oo) if is_named(part) else None).low
        if node.op_type == "Mod" or least >= 0 or (size / divisor).is_integer:
            result = size // divisor if node.op_type == "Div" else size - size // divisor * divisor
            self._entries[node.outputs[0]] = np.full(np.broadcast(top, bottom).shape, self.simplified(result), object)


def _doubtful(model: ir.Model) -> dict[ir.Node, list[Dim]]:
    """Our exports' resizes to a given size, with the new lengths of the axes that do not grow by a constant factor."""
    found = [
        node
        for node in (edit.walk(model, "Resize") if model.producer_name == "trtconv" else ())
        if edit.input_at(node, 3) and _AS_EXPORTED.items() <= edit.attributes_of(node).items()
    ]
    if not found:
        return {}
    copy = model.clone()
    sizes, twins = _Lengths(copy), dict(zip(edit.walk(model), edit.walk(copy), strict=True))
    for twin in twins.values():
        sizes.visit(twin)
    lengths = {}
    for node in found:
        before, after = sizes.shape(twins[node].inputs[0]), sizes.shape(twins[node].outputs[0])
        pairs = zip(before[2:], after[2:], strict=True) if before and after else [(unknown(), unknown())]
        lengths[node] = [sympy.S(new) for old, new in pairs if old != 1 and not (sympy.S(new) / old).is_number]
    return {node: each for node, each in lengths.items() if each}


def index_long_axes(model: ir.Model, profiles: Mapping[str, Profile]) -> None:
    """A resize stays one node if its axes are short at every size of the profiles. Those sizes then become limits."""
    if not (doubtful := _doubtful(model)):
        return
    axes = {
        size: (value.name or "", axis)
        for value in model.graph.inputs
        for axis, size in enumerate(edit.shape_of(value) or ())
        if is_named(size) and value.name in profiles
    }
    ends = {size: [profiles[name][end][axis] for end in (0, 2)] for size, (name, axis) in axes.items()}

    def is_short(length: Dim, from_zero: bool = False) -> bool:
        known = {size: ranges.between(0 if from_zero else low, high) for size, (low, high) in ends.items()}
        return bool(ranges.of_size(length, known.get).high <= _LONGEST_EXACT)

    for node, lengths in doubtful.items():
        if not all(map(is_short, lengths)):
            _gather(node, Site(model, node))
            continue
        for length in lengths:
            signs = [("<=", 1)] if is_short(length, from_zero=True) else [(">=", 0), ("<=", 1)]
            used = [size for size in axes if size in length.free_symbols]
            bounds = [(sign, ("size", *axes[size]), ends[size][end]) for size in used for sign, end in signs]
            limits.record(model, [Limit(bound, "a nearest resize is exact in this range") for bound in bounds])
    canonicalize.finish(model)
    inference.infer(model, check=False)


def at_any_size(model: ir.Model) -> ir.Model:
    """The model, or a copy that is right on axes of any length."""
    if _doubtful(model):
        index_long_axes(model := model.clone(), {})
    return model


def _gather(node: ir.Node, emit: Site) -> None:
    x = source = edit.inputs_of(node)[0]
    lengths = emit("Shape", source)
    for axis in range(2, edit.rank_of(source)):
        length, size = (emit("Gather", each, axis) for each in (lengths, node.inputs[3]))
        exact = Site(emit.model, node)
        exact.keep_fp32()
        step = exact("Div", exact.cast(length, FLOAT), exact.cast(size, FLOAT))
        cells = exact.cast(emit("Range", 0, size, 1), FLOAT)
        sources = emit("Min", exact.cast(exact("Mul", cells, step), INT64), emit("Sub", length, 1))
        x = emit("Gather", x, sources, axis=axis)
    emit.replace(x)
