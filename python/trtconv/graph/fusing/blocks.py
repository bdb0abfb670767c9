"""Gives our 16-bit 3D convolutions the work around them: joins, padding, norms, and the casts of an engine's ports.

A group norm has two halves. The convolution before it writes a table of each channel's mean, factor and bias, and those
after it apply the table as they load. A channel norm needs only its own pixel, so the convolution before it applies it.
The plugin takes a pass for whatever its kernel cannot do, so nothing here depends on the GPU.
"""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.fusing import channel_norms, conv3d_routing, padding
from trtconv.graph.kinds import FLOAT
from trtconv.operators import BY_NODE_TYPE
from trtconv.operators.packing import CHANNEL_ALIGNMENT
from trtconv.operators.spec import DOMAIN, UNTIMED, Operator
from trtconv.operators.volumetric import CONV, FUSED_CONV, FUSED_NORM, GROUP_NORM, activation_of, fused_attributes

_ARITHMETICS = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
_MOST_READERS = 2  # Each repeats the work, at worst in a pass.
_SOURCES = ("input", "second")


@dataclass
class _Layer:
    """A plugin's tensors, by their ports' names."""

    node: ir.Node
    name: str
    ports: dict[str, ir.Value]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, node: ir.Node) -> "_Layer":
        operator, attributes = BY_NODE_TYPE[node.op_type], edit.attributes_of(node)
        names = [port.name for port in operator.outputs_of(attributes)]
        ports = nodes.plugin_inputs(node) | dict(zip(names, node.outputs, strict=True))
        return cls(node, node.name or "", ports, attributes)

    def write(self, operator: Operator, place: ir.Node | None = None) -> None:
        """A new node makes the outputs among the ports, before `place` or the old node. What is then unused goes."""
        inputs = [self.ports[port.name] for port in operator.inputs if port.name in self.ports]
        outputs = [port.name for port in operator.outputs if port.name in self.ports]
        types = {name: int(value.dtype or 0) for name, value in self.ports.items()}
        attributes = fused_attributes(operator, self.attributes, types) | {"tactic": UNTIMED}
        node = edit.Emitter(place or self.node).node(operator.node_type, inputs, attributes, len(outputs), DOMAIN)
        node.name = self.name
        for port, value in zip(outputs, node.outputs, strict=True):
            edit.substitute(self.ports[port], value)
            self.ports[port] = value


def fuse_blocks(model: ir.Model, conv3d: conv3d_routing.Choice) -> None:
    if conv3d == "native" or (conv3d == "keep" and not any(nodes.our_nodes(model))):
        return
    for node in edit.walk(model, "Div", "Mul"):
        if node.graph is model.graph:  # Not every TensorRT builds a plugin in a loop or a branch.
            _adopt_channel_norm(node)
    for node in edit.walk(model, "Pad", "Concat"):
        _hand_on_edges(node)
    for node in edit.walk(model, "Concat"):
        _hand_on_join(node)
    for node, _ in nodes.our_nodes(model, GROUP_NORM):
        _hand_on_table(node)
    for node, _ in nodes.our_nodes(model, GROUP_NORM, FUSED_NORM):
        _hand_back_norm(node)
    for node in edit.walk(model, "Cast"):
        _hand_back_widening(node)
    for node in edit.walk(model, "Cast"):
        _hand_on_rounding(node)
    canonicalize.finish(model)


def give_back_casts(model: ir.Model) -> None:
    """Undoes the last two steps of `fuse_blocks`, so that a converted file's inputs and outputs can become FP16."""
    for node, _ in nodes.our_nodes(model, FUSED_CONV):
        conv, emit = _Layer.of(node), edit.Emitter(node)
        storage, output = conv.ports["weight"].dtype or FLOAT, node.outputs[0]
        conv.ports |= {port: emit.cast(x, storage) for port, x in conv.ports.items() if port in ("input", "residual")}
        if output.dtype != FLOAT:
            conv.write(FUSED_CONV)
            continue
        conv.ports["output"] = ir.Value(name=f"{output.name}/inner", type=ir.TensorType(storage), shape=output.shape)
        conv.write(FUSED_CONV)
        edit.substitute(output, emit.cast(conv.ports["output"], FLOAT))


def spared_passes(conv: ir.Node) -> list[ir.Value]:
    """Of a portable Conv of ours: the volume of each read or write that it will spare its neighbours."""
    if not _is_dense(conv):
        return []
    source, output = edit.inputs_of(conv)[0], conv.outputs[0]
    before = source.producer()
    is_loaded = nodes.operator_of(before) is GROUP_NORM or _joined(before) or padding.edge_padding(before)
    readers = output.consumers()
    has_moments = any(nodes.operator_of(reader) is GROUP_NORM for reader in readers)
    is_stored = output.is_graph_output() or any(map(channel_norms.ends_of, readers))
    return [source] * 2 * bool(is_loaded) + [output] * (2 if is_stored else has_moments)


def _is_dense(node: ir.Node) -> bool:
    is_conv = nodes.operator_of(node) in (CONV, FUSED_CONV) and node.attributes.get_int("group", 1) == 1
    return is_conv and edit.rank_of(node.outputs[0]) == 5


def _conv(node: ir.Node | None, beside: ir.Node) -> _Layer | None:
    if node is None or node.graph is not beside.graph or not _is_dense(node):
        return None
    layer = _Layer.of(node)
    return layer if layer.attributes["arithmetic"] in _ARITHMETICS.values() else None


def _loaders(node: ir.Node, ports: tuple[str, ...]) -> list[tuple[ir.Node, str]]:
    """If only a few convolutions read the node's output, each as one source and with no others than `ports`: those."""
    value, found = node.outputs[0], []
    if value.is_graph_output() or len(value.uses()) > _MOST_READERS:
        return []
    for reader in value.consumers():
        held = conv.ports if (conv := _conv(reader, node)) else {}
        names = [name for name in held if held[name] is value]
        if len(names) != 1 or names[0] not in ports or f"{names[0]}_table" in held:
            return []
        if "second" in held and "second" not in ports:
            return []
        found.append((reader, names[0]))
    return found


def _load(reader: ir.Node, ports: dict[str, ir.Value], **attributes: Any) -> None:
    conv = _Layer.of(reader)
    conv.ports |= ports
    conv.attributes |= attributes
    conv.write(FUSED_CONV)


def _has_whole_runs(value: ir.Value) -> bool:
    shape = edit.shape_of(value) or ()
    return len(shape) == 5 and isinstance(shape[1], int) and shape[1] > 0 and shape[1] % CHANNEL_ALIGNMENT == 0


def _adopt_channel_norm(node: ir.Node) -> None:
    norms = [norm for norm in channel_norms.ends_of(node) if norm.output.dtype in _ARITHMETICS]
    if not norms or norms[-1].source.dtype not in (FLOAT, norms[-1].output.dtype):
        return
    norm, emit = norms[-1], edit.Emitter(node)
    ports = {"input": norm.source, "norm_scale": emit.constant(norm.scale, FLOAT), "normalised": norm.output}
    if norm.bias.any():
        ports["norm_bias"] = emit.constant(norm.bias, FLOAT)
    attributes = {"norm": "channel", "norm_epsilon": norm.epsilon, "norm_floor": norm.floor}
    attributes |= {"arithmetic": _ARITHMETICS[norm.output.dtype or FLOAT], **activation_of("norm", norm.activation)}
    _Layer(node, node.name or "", ports, attributes).write(FUSED_NORM)


def _hand_on_edges(node: ir.Node) -> None:
    if found := padding.edge_padding(node):
        for reader, _ in _loaders(node, ("input",)):
            if not _repeats_edges(reader):
                _load(reader, {"input": found[0]}, edge_pads=found[1])


def _repeats_edges(conv: ir.Node) -> bool:
    return any(conv.attributes.get_ints("edge_pads", ()))


def _joined(node: ir.Node | None) -> list[ir.Value]:
    """The two volumes of a join that a convolution can make."""
    if node is None or not edit.is_op(node, "Concat") or node.attributes.get_int("axis") not in (1, -4):
        return []
    parts = edit.inputs_of(node)
    return parts if len(parts) == len(_SOURCES) and all(map(_has_whole_runs, parts)) else []


def _hand_on_join(node: ir.Node) -> None:
    if parts := _joined(node):
        for reader, _ in _loaders(node, ("input",)):
            _load(reader, dict(zip(_SOURCES, parts, strict=True)))


def _as_fused_norm(norm: _Layer) -> _Layer:
    """A GroupNorm, under the names that a FusedNorm and a FusedConv have for it."""
    if nodes.operator_of(norm.node) is FUSED_NORM:
        return norm
    names, given = {"input": "input", "output": "normalised"}, {**GROUP_NORM.defaults, **norm.attributes}
    ports = {names.get(name, f"norm_{name}"): value for name, value in norm.ports.items()}
    attributes = {"norm": "group", "norm_groups": given["groups"], "norm_epsilon": given["epsilon"]}
    return _Layer(
        norm.node, norm.name, ports, attributes | activation_of("norm", given) | {"arithmetic": given["arithmetic"]}
    )


def _hand_on_table(node: ir.Node) -> None:
    given = _Layer.of(node)
    source, loaders = given.ports["input"], _loaders(node, _SOURCES)
    if not loaders or "residual" in given.ports or not _has_whole_runs(source):
        return
    batch, channels = list(source.shape or ())[:2]
    shape = ir.Shape([batch, 3, channels])
    norm = _as_fused_norm(given)
    del norm.ports["normalised"]
    norm.ports["table"] = ir.Value(name=f"{node.name}/table", type=ir.TensorType(FLOAT), shape=shape)
    norm.attributes |= activation_of("norm")
    norm.write(FUSED_NORM)
    for reader, port in loaders:
        _load(reader, {port: source, f"{port}_table": norm.ports["table"]}, **activation_of(port, given.attributes))


def _hand_back_norm(node: ir.Node) -> None:
    norm = _as_fused_norm(_Layer.of(node))
    source = norm.ports.pop("input")
    conv = _conv(source.producer(), norm.node)
    if conv is None or conv.ports.get("output") is not source or conv.attributes.get("norm", "none") != "none":
        return
    conv.ports |= norm.ports
    conv.attributes |= norm.attributes
    conv.name += f" + {norm.name}"
    if edit.sole_consumer(source) is norm.node:
        del conv.ports["output"]
        conv.write(FUSED_CONV, norm.node)
    elif all(value.is_initializer() for name, value in norm.ports.items() if name.startswith("norm_")):
        conv.write(FUSED_CONV)  # It stays before the other readers, so it cannot wait for anything.


def _hand_on_rounding(cast: ir.Node) -> None:
    source = edit.inputs_of(cast)[0]
    if source.is_graph_input() and source.dtype == FLOAT:
        for reader, _ in _loaders(cast, ("input",)):
            if not _repeats_edges(reader):
                _load(reader, {"input": source})


def _hand_back_widening(cast: ir.Node) -> None:
    output = cast.outputs[0]
    if not output.is_graph_output() or output.dtype != FLOAT:
        return
    source = edit.inputs_of(cast)[0]
    conv = _conv(source.producer(), cast)
    if (
        conv is None
        or len(conv.node.outputs) > 1
        or "output" not in conv.ports
        or edit.sole_consumer(source) is not cast
    ):
        return
    conv.ports["output"] = output
    if "residual" in conv.ports and (wide := channel_norms.uncast(conv.ports["residual"])).dtype == FLOAT:
        conv.ports["residual"] = wide
    conv.write(FUSED_CONV)
