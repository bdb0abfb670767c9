"""Triton's config.pbtxt."""

import json

from trtconv import state
from trtconv.errors import Error
from trtconv.packaging.contents import Contents
from trtconv.serving.batching import batch_limit
from trtconv.serving.protocol import datatype
from trtconv.serving.settings import Settings
from trtconv.signature import TensorSpec


def model_config(name: str, contents: Contents, max_batch: int) -> str:
    batched = max_batch > 1
    limit = batch_limit(contents.inputs, contents.outputs, max_batch) if batched else 0
    lines = [f"name: {_text(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {limit}"]
    pairs = state.pairs(contents.inputs, contents.outputs)
    carried = {*pairs, *pairs.values()}
    for kind, specs in (("input", contents.inputs), ("output", contents.outputs)):
        lines += [f"{kind} {{ {_tensor(spec, batched)} }}" for spec in specs.values() if spec.name not in carried]
    lines.append(f"instance_group {{ count: 1 kind: KIND_GPU{_profiles(contents, batched)} }}")
    if batched:
        lines.append("dynamic_batching { }")
    if pairs:
        lines += [
            "sequence_batching {",
            f"  max_sequence_idle_microseconds: {round(1e6 * Settings.sequence_idle_seconds)}",
            f"  oldest {{ max_candidate_sequences: {Settings.max_sequences} }}",
            *(f"  state {{ {_state(contents.inputs[name], output)} }}" for name, output in pairs.items()),
            "}",
        ]
    return "\n".join(lines) + "\n"


def _profiles(contents: Contents, batched: bool) -> str:
    """Triton takes only an engine's first profile, unless the others are listed."""
    if len(profiles := contents.profiles) < 2:
        return ""
    if batched and any(len({(each[name][0][0], each[name][2][0]) for each in profiles}) > 1 for name in profiles[0]):
        raise Error(
            "Triton could join requests to a batch that no profile holds. Give all profiles one range of batch sizes, "
            "or leave out --max-batch."
        )
    return f" profile: {json.dumps(list(map(str, range(len(profiles)))))}"


def _state(spec: TensorSpec, output: str) -> str:
    if spec.shape is None or -1 in spec.shape:
        raise Error(
            f"the size of the state '{spec.name}' follows the inputs', but Triton starts every sequence with one size. "
            "Package the ONNX file with one shape for each input, or use `trtconv serve`."
        )
    form = _form(spec, batched=False)
    zeros = f'initial_state {{ name: "zeros" {form} zero_data: true }}'
    return f"input_name: {_text(spec.name)} output_name: {_text(output)} {form} {zeros}"


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tensor(spec: TensorSpec, batched: bool) -> str:
    return f"name: {_text(spec.name)} {_form(spec, batched)}"


def _form(spec: TensorSpec, batched: bool) -> str:
    if spec.shape is None:
        raise Error(f"the rank of '{spec.name}' is unknown, and Triton needs it. Give it a shape in the ONNX file.")
    kind = "BF16" if spec.dtype.name == "bfloat16" else datatype(spec).replace("FP64", "FP32")  # TensorRT has no FP64.
    sizes = list(spec.shape[batched:])
    if not sizes and not batched:
        raise Error(f"'{spec.name}' has no axes, which Triton refuses. Package the ONNX file, which gives it one.")
    dims = f"dims: {sizes}" if sizes else "dims: [1] reshape { }"  # It has only the batch axis.
    return f"data_type: TYPE_{kind} {dims}"
