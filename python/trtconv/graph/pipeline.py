"""The two lists of passes: any ONNX graph to the portable form, and that to what TensorRT's parser gets."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from trtconv.errors import Error, quoted
from trtconv.graph import canonicalize, guards, inference, nodes
from trtconv.graph.batches import sized_constants
from trtconv.graph.folding import axes, constants, frames, precomputing, sorting
from trtconv.graph.fusing import (
    attention,
    bev_pooling,
    blocks,
    conv3d_routing,
    deform_packs,
    dense_maps,
    epilogue,
    grouping,
    layer_norms,
    masking,
    modulation,
    offset_arithmetic,
    offset_convs,
    padding,
    pointwise,
    row_layers,
    row_sums,
    sharing,
    tokens,
)
from trtconv.graph.importing import foreign, libspconv, pooling, sampled_attention, written_out
from trtconv.graph.kinds import STORAGE
from trtconv.graph.lowering import (
    float_sizes,
    fp16_io,
    linear_layers,
    nans,
    narrowing,
    nearest,
    programs,
    quirks,
    tensorrt8,
)
from trtconv.graph.precision import retype, specialise
from trtconv.graph.rows import capacities, counts, engines, grids
from trtconv.signature import Profile

Pass = Callable[[ir.Model], list[str] | None]  # It changes the model, and may give lines for the user.


@dataclass(frozen=True)
class Settings:
    """All that decides what becomes of a graph. `trtconv.build` describes the options."""

    precision: str | None = None
    keep_fp32: Collection[str] = ()
    keep_float: Collection[str] = ()
    conv3d: conv3d_routing.Choice = "auto"
    capacity: capacities.Capacity | None = None
    profiles: Mapping[str, Profile] = field(default_factory=dict)  # Empty where the input sizes are not known.
    pointwise: str | None = None  # How the weights of libspconv's 1x1x1 layers are read.
    target: str = quirks.ANY  # Naming the TensorRT spares the graph the rewrites that only others need.
    fp16_io: bool = False
    several_profiles: Sequence[Mapping[str, Profile]] = ()  # If the engine has several. `profiles` then spans them.

    @property
    def each_profile(self) -> Sequence[Mapping[str, Profile]]:
        return self.several_profiles or [self.profiles]

    def __post_init__(self) -> None:
        if self.precision not in (None, *STORAGE):
            raise Error(f"the precision is {self.precision!r}, but must be one of {quoted(STORAGE)}.")
        if self.fp16_io and self.precision not in ("fp16", "int8"):
            raise Error("FP16 inputs and outputs need the precision fp16 or int8.")
        if not isinstance(self.conv3d, Mapping) and self.conv3d not in conv3d_routing.MODES:
            raise Error(f"conv3d is {self.conv3d!r}, but must be one of {quoted(conv3d_routing.MODES)}.")


def portable_passes(settings: Settings) -> Iterable[Pass]:
    # Importing.
    yield canonicalize.normalise
    yield partial(libspconv.adopt_libspconv, pointwise=settings.pointwise)
    yield canonicalize.check_plain_nodes
    yield axes.name_dynamic_axes
    yield pooling.settle_ceil_mode
    yield foreign.adopt_foreign_nodes
    if settings.capacity is not None:
        yield partial(capacities.set_capacity, capacity=settings.capacity)
    yield constants.fold_constants
    yield bev_pooling.precompute_selections
    yield sorting.shorten_sorts
    yield canonicalize.drop_zero_biases
    yield written_out.adopt_written_out_layers
    yield sampled_attention.adopt_sampled_attention
    yield inference.infer
    # Fusing.
    yield attention.fold_attention
    yield masking.adopt_masked_convolutions
    yield canonicalize.merge_duplicates
    yield counts.attach_counts
    yield counts.limit_rows
    yield modulation.fold_modulation
    yield from routing_passes(settings.conv3d)
    yield partial(guards.guard_outputs, with_plugins=False)  # Only such a file builds as it is.
    yield lambda model: specialise.choose_int8_layers(
        model, settings.precision, settings.keep_fp32, settings.keep_float
    )


def routing_passes(conv3d: conv3d_routing.Choice) -> Iterable[Pass]:
    """These run again when a build has timed its 3D convolutions."""
    yield partial(conv3d_routing.route_layers, choice=conv3d)
    yield padding.add_before_padding
    yield inference.infer
    yield epilogue.fold_epilogues
    yield canonicalize.finish


def capacity_passes(settings: Settings, specialised: bool) -> Iterable[Pass]:
    """These settle an engine's outputs and their shapes."""
    yield partial(capacities.choose_capacities, profiles=settings.profiles)
    if not specialised:
        if settings.target == quirks.TRT8:
            yield engines.refuse_depth_images
        yield row_sums.respell_row_sums
        yield lambda model: engines.count_selections(model, settings.profiles, quirks.lacking(model, settings.target))


def with_integer_passes(counting: Iterable[Pass], target: str) -> Iterable[Pass]:
    """Flags come before the counts, so that no padding raises one, and programs after, so that they take the keys."""
    yield quirks.hold_unsigned
    if target == quirks.TRT8:
        yield narrowing.require_32_bits
    yield from counting
    yield partial(programs.fuse_integers, has_int64=target != quirks.TRT8)


def engine_passes(settings: Settings, specialised: bool) -> Iterable[Pass]:
    """Without a precision the graph is only lowered, and stays portable."""
    precision, profiles, target = settings.precision, settings.profiles, settings.target
    counting = capacity_passes(settings, specialised) if precision else ()
    is_lowered = not specialised and (precision or target == quirks.TRT8)
    yield from with_integer_passes(counting, target) if is_lowered else counting
    if precision and not specialised:
        yield nans.keep_in_engine
        yield pointwise.drop_pointwise_maps
        yield grids.use_bitmaps
        yield dense_maps.flatten_dense_maps
        yield row_layers.adopt_row_norms
    yield partial(nearest.index_long_axes, profiles=profiles)
    yield partial(float_sizes.remove_fp64_sizes, profiles=profiles)
    yield partial(quirks.mend, target=target)
    fixed_axes = sized_constants.FixedAxes(profiles)
    if precision and not specialised:
        yield fixed_axes.fix
        yield precomputing.precompute
        yield sized_constants.precompute_for_any_batch
        yield bev_pooling.pool_products
        yield frames.drop_frame_axes
    if target == quirks.TRT8:
        yield partial(quirks.report_obstacles, target=target)
        yield partial(tensorrt8.lower_for_tensorrt8, with_plugins=bool(precision))
    if precision and not specialised:
        in_fp32: set[ir.Node] = set()
        yield lambda model: in_fp32.update(
            specialise.choose_arithmetic(model, precision, settings.keep_fp32, target == quirks.TRT8)
        )
        yield partial(offset_convs.adopt_offset_convolutions, in_fp32=in_fp32)
        yield partial(padding.adopt_padded_sums, in_fp32=in_fp32)
        yield partial(row_layers.adopt_row_layers, in_fp32=in_fp32)
        if target == quirks.TRT8:
            yield partial(linear_layers.adopt_sibling_layers, in_fp32=in_fp32)
        yield partial(retype.retype, storage=STORAGE[precision], in_fp32=in_fp32)
        yield partial(sharing.sort_maps, profiles=profiles)
        yield sharing.fill_once
        yield partial(specialise.make_plugins, name=precision, in_fp32=in_fp32)
    if settings.fp16_io:
        yield blocks.give_back_casts
        yield fp16_io.narrow_ports
    if precision:
        yield offset_arithmetic.fuse_offset_arithmetic
        yield tokens.join_maps_as_tokens
        yield guards.guard_outputs
    yield fixed_axes.release
    yield guards.write_limits
    yield partial(float_sizes.remove_fp64_sizes, profiles=profiles)  # Limits may have floats,
    yield guards.write_limits  # and tables of floats have limits.
    if precision and not specialised:
        yield partial(blocks.fuse_blocks, conv3d=settings.conv3d)
    yield partial(quirks.mend, target=target)  # Some findings depend on the types.
    yield from (partial(axes.unname_unequal_axes, profiles=each) for each in settings.each_profile)
    if precision and target == quirks.TRT8:
        yield layer_norms.adopt_layer_norms
        yield linear_layers.fuse_relus
    if precision:
        yield grouping.group_layers
        yield deform_packs.pack_deformable_layers
    if target == quirks.ANY:
        yield partial(quirks.report_obstacles, target=target)


def make_portable(model: ir.Model, settings: Settings) -> None:
    """A model that has a precision already is left as it is."""
    nodes.check_versions(model)
    if not nodes.precision_of(model):
        run(model, portable_passes(settings))
    elif settings.capacity is not None or settings.keep_float or settings.conv3d in ("plugin", "native"):
        nodes.require_portable(model)


def make_for_engine(model: ir.Model, settings: Settings) -> list[str]:
    """Takes a portable model, or one that has its precision already."""
    settled = nodes.precision_of(model)
    if settled and (settings.keep_fp32 or settings.precision not in (None, settled)):
        raise Error(f"the file was converted for {settled} already. Start from the file that it was made from.")
    return run(model, engine_passes(replace(settings, precision=settings.precision or settled), bool(settled)))


def run(model: ir.Model, passes: Iterable[Pass]) -> list[str]:
    return [line for step in passes for line in step(model) or ()]
