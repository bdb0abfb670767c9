"""What `convert` and `inspect` say of a model."""

import warnings
from collections import Counter, defaultdict

import onnx_ir as ir

from trtconv.errors import Error
from trtconv.graph import canonicalize, edit, nodes
from trtconv.graph.importing import foreign
from trtconv.graph.lowering import quirks
from trtconv.graph.rows.capacities import sized_layers
from trtconv.operators.spec import DOMAIN
from trtconv.signature import COUNT_SUFFIX, NEXT_SUFFIX, OVERFLOW_SUFFIX, STATE_SUFFIX


def changes(model: ir.Model) -> list[str]:
    lines = [f"Rewrote {count} {old} as {new}" for (old, new), count in foreign.rewritten(model).items()]
    ours = Counter(node.op_type for node in edit.walk(model) if node.domain == DOMAIN)
    listed = ", ".join(f"{count} {op_type}" for op_type, count in ours.most_common())
    rows = {node.name: node.attributes.get_int("capacity", 0) for node in sized_layers(model)}
    lines.append(f"trtconv's layers: {listed or 'none'}")
    return lines + [f"Capacity of {name}: {count} rows" for name, count in rows.items() if count > 0]


def obstacles(model: ir.Model) -> list[str]:
    """The nodes that will not build as they are. It needs no TensorRT, and so knows less than `inspect`."""
    others = defaultdict(list)
    for node in edit.walk(model):
        if canonicalize.is_foreign(node):
            others[node.op_type].append(node)
    lines = [
        f"Will not build without its own plugin: layer '{node.name}' ({op_type})"
        f"{f' and {len(more)} like it' * bool(more)}. Unless TensorRT ships that, give its library to `build` with "
        f"--plugin-lib, or {quirks.CUT}."
        for op_type, (node, *more) in others.items()
    ]
    if nodes.precision_of(model):  # Converting has warned of the rest.
        return lines
    mended = model.clone()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            quirks.mend(mended, quirks.ANY)
        found = quirks.obstacles(mended, quirks.ANY)
    except Error as error:
        found = [str(error)]
    return lines + [f"Will not build: {obstacle}" for obstacle in found]


def trtexec_8_options(model: ir.Model) -> list[str]:
    """For an FP16 file. The parser adds layers without names, so FP32 is the rule, and the FP16 nodes are listed."""
    halves = [
        f"{node.name}:fp16"
        for node in edit.walk(model)
        if ir.DataType.FLOAT16 in (types := {value.dtype for value in edit.inputs_of(node)})
        and (node.domain == DOMAIN or ir.DataType.FLOAT not in types)
        and "," not in (node.name or ",")
    ]
    return ["--fp16", "--noTF32", "--precisionConstraints=prefer", f"--layerPrecisions={','.join(['*:fp32', *halves])}"]


def output_notes(names: list[str]) -> list[str]:
    """What the outputs mean that the model's author did not write."""
    notes = {
        COUNT_SUFFIX: "says how many rows of the output of that name are real",
        OVERFLOW_SUFFIX: "is a flag, which is zero unless an input is beyond that layer's capacity or limits",
        NEXT_SUFFIX: f"is the next frame's {STATE_SUFFIX} input of that name, which --sequence passes on",
    }
    return [f"Each {end} {text}." for end, text in notes.items() if any(name.endswith(end) for name in names)]
