"""Lets the GPU choose the kernel and tile of each distinct convolution, and writes the choice into its node."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from trtconv import cache, native
from trtconv.building.kernel_timer import KernelTimer, Plugin
from trtconv.device import cuda
from trtconv.errors import Error
from trtconv.files import digest_of
from trtconv.graph import edit, inference, nodes, pipeline
from trtconv.graph.pipeline import Settings
from trtconv.operators.deformable import DEFORM_CONV, DEFORM_CONV_PACK
from trtconv.operators.shapes import is_static
from trtconv.operators.spec import UNTIMED
from trtconv.operators.volumetric import CONV, CONV_TRANSPOSE, FUSED_CONV

# The work of the others follows their data, or runs as parallel branches of a CUDA graph.
_TIMED = CONV, CONV_TRANSPOSE, FUSED_CONV, DEFORM_CONV, DEFORM_CONV_PACK
_CACHE_BYTES = 2**18


def choose_kernels(prepared: ir.Model, source: ir.Model, settings: Settings) -> None:
    """`prepared` is what the passes for an engine made of `source`."""
    timer = functools.cache(KernelTimer)
    with cuda.Context.current():
        machine = cuda.Context.current().describe(), _library()
        for node, plugin, output in usual_layers(prepared, source, settings):
            key = machine, node.op_type, plugin.attributes, plugin.inputs
            entry = cache.Entry.of("kernels", key, _CACHE_BYTES)
            with suppress(Error):  # As when the GPU's memory is short. The cost model then chooses.
                if not (text := entry.read().decode()):
                    text = tactic_text(timer().quickest(plugin), output)
                    entry.write(text.encode())
                edit.set_attributes(node, tactic=text)


def tactic_text(tactic: native.Tactic | None, output: tuple[int, ...]) -> str:
    return " ".join(map(str, (tactic.kernel, tactic.tile_columns, tactic.splits, *output))) if tactic else UNTIMED


def usual_layers(
    prepared: ir.Model, source: ir.Model, settings: Settings
) -> Iterator[tuple[ir.Node, Plugin, tuple[int, ...]]]:
    """The nodes that can be timed, each as it is at the first profile's usual shapes, with its output's shape."""
    wanted = {node.name: node for node, _ in nodes.our_nodes(prepared, *_TIMED)}
    sized = prepared
    if not all(map(_has_sizes, wanted.values())) and not nodes.precision_of(source):
        usual = {name: profile[1] for name, profile in settings.each_profile[0].items()}
        with suppress(Error):
            fixed = inference.at_shapes(source, usual)
            profiles = {name: (shape, shape, shape) for name, shape in usual.items()}
            pipeline.make_for_engine(fixed, replace(settings, profiles=profiles, several_profiles=()))
            sized = fixed
    for node, operator in nodes.our_nodes(sized, *_TIMED):
        twin, attributes = wanted.get(node.name), edit.attributes_of(node)
        if twin and edit.attributes_of(twin) == attributes and _has_sizes(node):
            given = nodes.plugin_inputs(node).items()
            inputs = [
                (operator.inputs[operator.port(name)], x.dtype or ir.DataType.FLOAT, _sizes(x)) for name, x in given
            ]
            has_first = operator.outputs[0] in operator.outputs_of(attributes)  # The library knows a layer by that.
            yield twin, Plugin(operator, attributes, inputs), _sizes(node.outputs[0]) if has_first else ()


def _has_sizes(node: ir.Node) -> bool:
    return all(is_static(edit.shape_of(value)) for value in (*node.inputs, *node.outputs))


def _sizes(value: ir.Value) -> tuple[int, ...]:
    return tuple(map(int, edit.shape_of(value) or ()))


@functools.cache
def _library() -> tuple[str | None, ...]:
    """Its kernels may change under one version number, and two settings keep it from some."""
    return digest_of([native.library_path("trtconv")]), *map(os.environ.get, ("TRTCONV_PORTABLE", "TRTCONV_SHARED_KIB"))
