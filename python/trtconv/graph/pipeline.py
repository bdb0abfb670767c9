"""The passes that make any ONNX graph portable, in order. `lowering.prepare` takes it from there to a TensorRT."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from trtconv.graph import canonicalize, inference, sparse_counts
from trtconv.graph.folding import constants, sorting
from trtconv.graph.fusing import attention, conv3d_routing, epilogue, masking, modulation, padding
from trtconv.graph.importing import axes, foreign, libspconv, pooling, sampled_attention, written_out
from trtconv.graph.rows import capacities

Pass = Callable[[ir.Model], object]


def portable_passes(conv3d: conv3d_routing.Choice, capacity: capacities.Capacity | None) -> list[Pass]:
    return [
        # Importing.
        canonicalize.normalise,
        libspconv.adopt_libspconv,
        axes.name_dynamic_axes,
        pooling.settle_ceil_mode,
        foreign.adopt_foreign_nodes,
        *([partial(capacities.set_capacity, capacity=capacity)] if capacity is not None else []),
        constants.fold_constants,
        sorting.shorten_sorts,
        canonicalize.drop_zero_biases,
        written_out.adopt_written_out_layers,
        sampled_attention.adopt_sampled_attention,
        inference.infer,
        # Fusing.
        attention.fold_attention,
        masking.adopt_masked_convolutions,
        canonicalize.merge_duplicates,
        sparse_counts.attach_counts,
        modulation.fold_modulation,
        *routing_passes(conv3d),
    ]


def routing_passes(conv3d: conv3d_routing.Choice) -> list[Pass]:
    """These run again when a build has timed its 3D convolutions."""
    return [
        partial(conv3d_routing.route_layers, choice=conv3d),
        padding.add_before_padding,
        canonicalize.make_names_unique,
        inference.infer,
        epilogue.fold_epilogues,
        canonicalize.finish,
    ]


def run(model: ir.Model, passes: Sequence[Pass]) -> None:
    for step in passes:
        step(model)
