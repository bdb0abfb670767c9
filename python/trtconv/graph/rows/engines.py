"""For an engine, any selection from a bounded set becomes a capacity and a count, as the rows of sparse tensors are.

The engine then has no size that depends on the data, so it is one CUDA graph and builds with every TensorRT. A portable
file keeps its standard nodes, and so does an engine wherever their rows cannot be followed.
"""

import math
from collections.abc import Mapping

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, guards, nodes
from trtconv.graph.folding.constants import fold_constants
from trtconv.graph.kinds import FLOATS
from trtconv.graph.rows import boxes, indexing, shaping
from trtconv.graph.rows.following import SELECTING, Follower
from trtconv.graph.rows.selecting import LARGEST_K
from trtconv.operators.sparse import SCATTER_ROWS
from trtconv.signature import Profile

OBSTACLE = "trtconv.obstacle"  # In the `meta` of a selection that stays: why it does.
_OPSET = 13  # The rules write their nodes as from this one on.
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# Multiply-adds on padded rows. Above it, a TensorRT that has NonZero may well be faster with just the real ones.
_MOST_WORK = 2**30


def count_selections(model: ir.Model, profiles: Mapping[str, Profile], lacking: set[ir.Node]) -> None:
    """Also writes the sorts, scatters and RoiAligns that the TensorRT is `lacking` with our operators."""
    selections, sized = list(edit.walk(model, *SELECTING)), shaping.sized_by_data(model)
    poolings = boxes.poolings(model)
    replaced = [*_long_sorts(model, profiles, lacking), *lacking.intersection([*_scatters(model), *poolings])]
    replaced += filter(indexing.writes_at_points, edit.walk(model, "ScatterElements", "ScatterND"))
    chosen = [*selections, *(node for node in poolings if _follows(node, selections))]
    is_needed, obstacle, tried = not lacking.isdisjoint(selections), "", set()
    # What the TensorRT can build as it is, is given up step by step.
    for wanted in ([*chosen, *sized, *replaced], [*chosen, *replaced], replaced):
        if not wanted or (names := frozenset(node.name for node in wanted)) in tried:
            continue
        tried.add(names)
        try:
            trial = _counted(model, names, profiles, checks_work=not is_needed and wanted is not replaced)
        except (Error, ArithmeticError, LookupError, TypeError, ValueError) as error:
            reason = str(error) if isinstance(error, Error) else "a layer whose sizes cannot be worked out."
            obstacle = obstacle if wanted is replaced and selections else reason
            continue
        model.graph, model.ir_version = trial.graph, trial.ir_version
        break
    for node in edit.walk(model, *SELECTING) if obstacle else ():
        node.meta[OBSTACLE] = obstacle


def refuse_depth_images(model: ir.Model) -> None:
    """For TensorRT 8. BEVFusion's view transform was as far off there as with no depth image, for an unknown reason."""
    standard = filter(indexing.writes_at_points, edit.walk(model, "ScatterElements", "ScatterND"))
    ours = [
        node for node, _ in nodes.our_nodes(model, SCATTER_ROWS) if nodes.own_attributes(node)["reduction"] == "last"
    ]
    for node in (*standard, *ours):
        indices = [value for value in edit.inputs_of(node) if value.dtype not in FLOATS]
        divisions = filter(None, (edit.producer(value, "Div") for value in edit.ancestors(indices)))
        if any(each.outputs[0].dtype in FLOATS and edit.constant(each.inputs[1]) is None for each in divisions):
            with nodes.at_layer(node):
                raise Error(
                    "it writes an image at projected points, which gave wrong results on TensorRT 8.5. "
                    "Make that image an input of the model, or use a later TensorRT."
                )


def _follows(node: ir.Node, selections: list[ir.Node]) -> bool:
    return not edit.ancestors(edit.inputs_of(node)[1:]).isdisjoint(each.outputs[0] for each in selections)


def _scatters(model: ir.Model) -> list[ir.Node]:
    found = edit.walk(model, "ScatterElements", "ScatterND")
    return [node for node in found if node.attributes.get_string("reduction") in indexing.REDUCTIONS]


def _at_largest(model: ir.Model, profiles: Mapping[str, Profile]) -> dict[str | None, ir.Node]:
    """The nodes of a copy for the largest inputs, by name."""
    copy = model.clone()
    for value in copy.graph.inputs:
        if value.name and value.name in profiles:
            value.shape = ir.Shape(profiles[value.name][2])
    fold_constants(copy)
    return {node.name: node for node in edit.walk(copy)}


def _long_sorts(model: ir.Model, profiles: Mapping[str, Profile], lacking: set[ir.Node]) -> list[ir.Node]:
    """TensorRT builds a TopK whose k is dynamic whatever the profile is, and fails when it runs."""
    sorts = list(edit.walk(model, "TopK"))
    dynamic = [node for node in sorts if node not in lacking and edit.integers(node, 1, "") is None]
    largest = _at_largest(model, profiles) if dynamic and profiles else {}
    long = [
        node
        for node in dynamic
        if node.name in largest and max(edit.integers(largest[node.name], 1, "") or [0]) > LARGEST_K
    ]
    return [*lacking.intersection(sorts), *long]


def _work(node: ir.Node) -> int:
    """Of a product. A size that is not known counts as one."""
    first, second, result = (
        [size if isinstance(size, int) else 1 for size in edit.shape_of(value) or (1,)]
        for value in (node.inputs[0], edit.input_at(node, 1), node.outputs[0])
    )
    if node.op_type.startswith("Conv"):
        return math.prod(result if node.op_type == "Conv" else first) * math.prod(second[1:])
    return math.prod(result) * first[-1] if node.op_type == "MatMul" else math.isqrt(math.prod(first + second + result))


def _counted(
    model: ir.Model, names: frozenset[str | None], profiles: Mapping[str, Profile], checks_work: bool
) -> ir.Model:
    trial = model.clone()
    canonicalize.raise_opset(trial, _OPSET)
    adopted = boxes.adopt_standard_nodes(trial, names)
    follower = Follower(trial, lambda node: node.name in names, is_for_engine=True)
    follower.count_outputs()
    if not follower.close() and not adopted:
        return model
    canonicalize.finish(trial)
    fold_constants(trial)
    products = [node.name for node in follower.readers if edit.is_op(node, *_PRODUCTS)]
    if checks_work and products:
        largest = _at_largest(trial, profiles)
        if sum(_work(largest[name]) for name in products if name in largest) > _MOST_WORK:
            with nodes.at_layer(next(node for node in follower.readers if edit.is_op(node, *_PRODUCTS))):
                raise Error("it would work on too many rows of padding.")
    if len(trial.graph.outputs) > len(model.graph.outputs):
        guards.reopen_outputs(trial)
    return trial
