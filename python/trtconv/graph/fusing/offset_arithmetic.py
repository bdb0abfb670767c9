"""Does the FP32 arithmetic on a deformable layer's offsets in one pass, with its splits, joins and repeats.

TensorRT would take a pass for each of those, over a tensor that is several times as large as the layer's input.
"""

import math

import numpy as np
import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing.channel_programs import Channel, Traced, Tracer
from trtconv.graph.kinds import FLOAT, STORAGE
from trtconv.operators.arithmetic import CHANNEL_ARITHMETIC, MOST_SOURCES, NO_SOURCE, Operation
from trtconv.operators.attention import DEFORM_ATTENTION
from trtconv.operators.deformable import DEFORM_CONV, DEFORM_SAMPLE
from trtconv.operators.shapes import Shape, with_channels
from trtconv.operators.spec import Operator
from trtconv.precisions import float_precision

# The port with the offsets, and how many of its first axes number the pixels.
_OFFSETS = {DEFORM_CONV: ("offset", 1), DEFORM_SAMPLE: ("offset", 3), DEFORM_ATTENTION: ("locations", 2)}


def fuse_offset_arithmetic(model: ir.Model) -> None:
    """Takes a model with a precision. Layers that share their offsets share the pass."""
    precision = nodes.precision_of(model)
    assert precision is not None
    made: dict[tuple[ir.Graph | None, ir.Value, ir.Value | None], dict[str, ir.Value | None]] = {}
    for node, operator in nodes.our_nodes(model, *_OFFSETS):
        ports = nodes.plugin_inputs(node)
        key = node.graph, ports[_OFFSETS[operator][0]], ports.get("mask")
        if key not in made:
            made[key] = _fused_ports(node, operator, precision)
        if made[key]:
            _set_inputs(node, operator, {port: value for port, value in (ports | made[key]).items() if value})
    if any(made.values()):
        canonicalize.finish(model)


def _fused_ports(node: ir.Node, operator: Operator, precision: str) -> dict[str, ir.Value | None]:
    """The inputs that change. A mask that would take a pass of its own becomes a joint one."""
    ports, (port, leading) = nodes.plugin_inputs(node), _OFFSETS[operator]
    shape = edit.shape_of(ports[port]) or ()
    tracer = Tracer(shape[:leading], shape[2:] if operator is DEFORM_CONV else (), (STORAGE[precision], FLOAT))
    traced = tracer.trace(ports[port]) if len(shape) > 2 else None
    if traced is None or traced.length == 1 or not traced.copies or len(_sources(traced)) > MOST_SOURCES:
        return {}
    changed: dict[str, ir.Value | None] = {}
    if operator is DEFORM_CONV and "mask" in ports and (mask := tracer.trace(ports["mask"])) and mask.copies:
        joint = Traced(np.concatenate([traced.programs, mask.programs], 1))
        if len(_sources(joint)) <= MOST_SOURCES:
            traced, changed = joint, {"mask": None}
    emit = edit.Emitter(node)
    if operator is not DEFORM_CONV:
        return {port: _emit_on_rows(emit, traced, shape, leading, precision)}
    result = _emit_pass(emit, traced, _sources(traced), precision)
    edit.set_shape(result, with_channels(shape, traced.programs.size))
    return changed | {port: result}


def _emit_on_rows(emit: edit.Emitter, traced: Traced, shape: Shape, leading: int, precision: str) -> ir.Value:
    """For tensors with the channels last, which the plugin takes as [batch, pixel, channel]."""
    sources, pixels = _sources(traced), -1 if leading > 2 else 0
    rows = [emit("Reshape", x, [0, pixels, math.prod((edit.shape_of(x) or ())[leading:])]) for x in sources]
    flat = _emit_pass(emit, traced, rows, precision)
    edit.set_shape(flat, (shape[0], math.prod(shape[1:leading]), traced.programs.size))
    sizes = emit("Gather", emit("Shape", sources[0]), list(range(leading)))
    result = emit("Reshape", flat, emit("Concat", sizes, list(shape[leading:]), axis=0))
    edit.set_shape(result, shape)
    return result


def _sources(traced: Traced) -> list[ir.Value]:
    return list(dict.fromkeys(channel.source for channel in traced.channels))


def _emit_pass(emit: edit.Emitter, traced: Traced, inputs: list[ir.Value], precision: str) -> ir.Value:
    sources, shape = _sources(traced), (traced.length, traced.programs.size)
    steps, constants = np.full((*shape, 3), (Operation.KEEP, NO_SOURCE, 0), np.int32), np.zeros(shape, np.float32)
    for channel, program in enumerate(traced.programs.flat):
        for index, (operation, operand) in enumerate(program.steps):
            if isinstance(operand, Channel):
                steps[index, channel] = operation, sources.index(operand.source), operand.number
            else:
                steps[index, channel, 0], constants[index, channel] = operation, operand
    ports = {"steps": emit.constant(steps), "constants": emit.constant(constants)}
    ports |= {f"source{number}": value for number, value in enumerate(inputs)}
    node = nodes.emit_plugin(emit, CHANNEL_ARITHMETIC, float_precision(precision), ports)
    node.outputs[0].dtype = FLOAT
    return node.outputs[0]


def _set_inputs(node: ir.Node, operator: Operator, ports: dict[str, ir.Value]) -> None:
    if len(ports) < len(node.inputs):
        edit.set_attributes(node, joint_mask=1)
    node.resize_inputs(len(ports))
    for index, value in enumerate(ports.values()):
        node.replace_input_with(index, value)
    edit.set_attributes(node, input_types=operator.input_types({port: int(x.dtype or 0) for port, x in ports.items()}))
