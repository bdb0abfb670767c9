"""Brings any ONNX file into the plain form that the rewrites expect, and clears up after them."""

import itertools

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtconv.errors import Error
from trtconv.graph import edit
from trtconv.graph.kinds import ELEMENTWISE
from trtconv.operators.spec import DOMAIN


def normalise(model: ir.Model, keep_unused: bool = False) -> None:
    """Inlines functions, turns constants into initializers that are not inputs, and gives everything a name."""
    if "ai.onnx" in model.opset_imports:  # The standard domain's other name.
        model.opset_imports.setdefault(edit.STANDARD, model.opset_imports.pop("ai.onnx"))
    try:
        passes.TopologicalSortPass()(model)
        passes.InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise Error(f"the model is not a valid graph: {error}") from None
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in edit.walk(model):
        node.name = node.name or f"{node.op_type}_{node.outputs[0].name if node.outputs else ''}"
    model.ir_version = max(model.ir_version, 4)  # Before that, each initializer had to be an input too.
    (make_names_unique if keep_unused else finish)(model)


def check_plain_nodes(model: ir.Model) -> None:
    """Holds the nodes that rewrites take apart against their definitions. TensorRT's parser judges the others."""
    opset = model.opset_imports.get(edit.STANDARD, 1)
    for node in edit.walk(model, *ELEMENTWISE, "Concat", "Transpose"):
        if not onnx.defs.has(node.op_type, opset):  # It may be a plugin's, from before ONNX took the name.
            continue
        schema, given = onnx.defs.get_schema(node.op_type, opset), node.attributes
        faults = [
            f"its attribute '{name}' {'has the wrong type' if name in given else 'is missing'}"
            for name, wanted in schema.attributes.items()
            if (given[name].type != int(wanted.type) if name in given else wanted.required)  # type: ignore[call-overload]
        ]
        fits = schema.min_input <= len(edit.inputs_of(node)) <= schema.max_input or node.op_type == "Clip"
        if not (fits and edit.input_at(node, 0) and node.outputs):
            faults.append("an input or its output is missing, or it has too many")
        if faults:
            raise Error(f"layer '{node.name}' ({node.op_type}) is damaged: {faults[0]}.")


def drop_zero_biases(model: ir.Model) -> None:
    """PyTorch's exporter gives a convolution without a bias one of zeros, and in 3D one of the wrong shape."""
    for node in edit.walk(model, "Conv", "ConvTranspose"):
        bias = edit.constant(edit.input_at(node, 2))
        if bias is not None and not bias.any():
            node.resize_inputs(2)


def drop_identities(model: ir.Model) -> None:
    """onnx-ir 1.0 also drops the copy between two outputs of one tensor, which is put back."""
    outputs = model.graph.outputs
    names = [value.name for value in outputs]
    passes.IdentityEliminationPass()(model)
    for index, (name, value) in enumerate(zip(names, list(outputs), strict=True)):
        if value in outputs[:index]:
            outputs[index] = copy = edit.Emitter(model.graph)("Identity", value)
            copy.shape = value.shape
        outputs[index].name = name


def merge_duplicates(model: ir.Model) -> None:
    """Layers with one mask then share its list of pixels, and layers with the same sites their map."""
    passes.DeduplicateInitializersPass(size_limit=16)(model)
    passes.CommonSubexpressionEliminationPass()(model)


def raise_opset(model: ir.Model, opset: int) -> None:
    if model.opset_imports.get(edit.STANDARD, opset) >= opset:
        return
    for node in edit.walk(model):  # The converter stops at a node that it cannot find in ONNX's own domain.
        if node.domain == edit.STANDARD and not is_standard(node):
            node.domain = "other"
    finish(model)
    try:
        ir.external_data.load_to_model(model)
        converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except Exception as error:  # Its exceptions have no common base.
        raise Error(f"this needs opset {opset}, to which the model cannot be raised: {error}") from None
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    marks = {node.name: node.metadata_props for node in edit.walk(model)}
    for node in edit.walk(converted):  # The converter drops them.
        node.metadata_props.update(marks.get(node.name, {}))
    model.graph, model.ir_version = converted.graph, max(model.ir_version, needed)
    normalise(model)


def is_standard(node: ir.Node) -> bool:
    """Some exporters put their plugins' nodes in ONNX's own domain."""
    return node.domain == edit.STANDARD and onnx.defs.has(node.op_type)


def is_foreign(node: ir.Node) -> bool:
    return not is_standard(node) and node.domain != DOMAIN


def constant_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes of constants that folding has left. TensorRT computes them once, when it builds the engine."""
    found: set[ir.Node] = set()
    for node in edit.walk(model):
        fixed = [value.is_initializer() or value.producer() in found for value in edit.inputs_of(node)]
        if fixed and all(fixed) and is_standard(node) and not edit.subgraphs(node):
            found.add(node)
    return found


def make_names_unique(model: ir.Model) -> None:
    """Across subgraphs too. ONNX lets a later tensor share a name with one inside, but runtimes reorder the nodes."""
    passes.NameFixPass()(model)
    taken: set[str | None] = set()
    for graph in model.graphs():
        made = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *made)):
            if value.name and value.name in taken:
                names = (f"{value.name}_{number}" for number in itertools.count(len(taken)))
                value.name = next(name for name in names if name not in taken and name not in graph.initializers)
            taken.add(value.name)


def finish(model: ir.Model) -> None:
    """Drops what is unused, makes names unique, and declares the domains in use."""
    passes.RemoveUnusedNodesPass()(model)
    for graph in model.graph.subgraphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]
    make_names_unique(model)
    for node in edit.walk(model):
        model.opset_imports.setdefault(node.domain, 1)
    passes.RemoveUnusedOpsetsPass()(model)
