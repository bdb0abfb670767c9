"""FusedConv and FusedNorm: tensors by the plugin's input names, with unpacked weights, and attributes."""

import random

import torch
from torch.nn import functional

from tests.support.kernels import GUARD, Guarded, in_fp64
from trtconv import native
from trtconv.operators.volumetric import FUSED_CONV, FUSED_NORM, activation_of, fused_attributes
from trtconv_torch.kernels import ONNX_TYPES

ARITHMETICS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
ACTIVATIONS = ("none", "relu", "leaky_relu", "gelu", "silu")


def activate(x, attributes, prefix=""):
    name = attributes.get(f"{prefix}activation", "none")
    if name == "leaky_relu":
        return functional.leaky_relu(x, attributes[f"{prefix}alpha"])
    return x if name == "none" else getattr(functional, name)(x)


def spread(values):
    return values[..., None, None, None] if torch.is_tensor(values) else values


def convolve(t, attributes, rounded):
    sources = []
    for name in [name for name in ("input", "second") if name in t]:
        x = t[name]
        if f"{name}_table" in t:
            mean, factor, bias = map(spread, t[f"{name}_table"].unbind(1))
            x = activate((x - mean) * factor + bias, attributes, f"{name}_")
        sources.append(rounded(x))
    x = torch.cat(sources, 1)
    for name, mode in (("edge_pads", "replicate"), ("pads", "constant")):
        x = functional.pad(x, [attributes.get(name, [0] * 6)[index] for index in (2, 5, 1, 4, 0, 3)], mode)
    y = torch.conv3d(x, t["weight"], None, attributes["strides"], 0, attributes["dilations"])
    return activate(y * spread(t.get("scale", 1)) + spread(t.get("bias", 0)) + t.get("residual", 0), attributes)


def normalise(x, t, attributes):
    """The table and the result."""
    epsilon, found = attributes["norm_epsilon"], {}
    scale, bias = (t.get(f"norm_{name}", x.new_full(x.shape[1:2], x0)) for name, x0 in (("scale", 1), ("bias", 0)))
    if attributes["norm"] == "channel":
        y = x / (x.square().sum(1, keepdim=True) + epsilon).sqrt().clamp_min(attributes["norm_floor"])
        y = y * spread(scale) + spread(bias)
    else:
        groups = attributes["norm_groups"]
        y = torch.group_norm(x, groups, scale, bias, epsilon)
        moments = torch.var_mean(x.reshape(len(x), groups, -1), 2, correction=0)
        variance, mean = (each.repeat_interleave(x.shape[1] // groups, 1) for each in moments)
        table = torch.stack([mean, scale / (variance + epsilon).sqrt(), bias.expand_as(mean)], 1)
        found["table"] = functional.pad(table, (0, -x.shape[1] % 8))
    return found | {"normalised": activate(y + t.get("norm_residual", 0), attributes, "norm_")}


def by_pytorch(tensors, attributes, dtype=torch.float64):
    """Every output that the layer could give, in FP64. What the layers before and after it would see is rounded."""
    t = in_fp64(tensors)
    output = convolve(t, attributes, lambda x: x.to(dtype).double()) if "weight" in t else t["input"]
    norm = attributes.get("norm", "none")
    seen = output.to(dtype).double() if norm == "group" else output
    return {"output": output} | ({} if norm == "none" else normalise(seen, t, attributes))


class Layer:
    """`outputs` has the type of each output that it gives."""

    def __init__(self, tensors, attributes, outputs, dtype):
        self.tensors, self.outputs, self.dtype = tensors, outputs, dtype
        self.operator = FUSED_CONV if "weight" in tensors else FUSED_NORM
        types = {name: x.dtype for name, x in tensors.items()} | outputs
        channels = {"input_channels": tensors["weight"].shape[1]} if "weight" in tensors else {}
        given = attributes | channels | {"arithmetic": ARITHMETICS[dtype]}
        self.attributes = fused_attributes(self.operator, given, {name: ONNX_TYPES[x] for name, x in types.items()})
        self.native = native.Layer(self.operator.node_type, self.attributes)

    def __repr__(self):
        return f"{ {name: tuple(x.shape) for name, x in self.tensors.items()} } {self.attributes}"

    def cuda(self):
        self.tensors = {name: tensor.cuda() for name, tensor in self.tensors.items()}
        return self

    def expected(self):
        found = by_pytorch(self.tensors, self.attributes, self.dtype)
        return {name: found[name] for name in self.outputs}

    def place(self):
        """Each tensor as an engine holds it, between bands of poison, and their descriptions."""
        held, device = {}, self.tensors["input"].device
        for name in [port.name for port in self.operator.inputs if port.name in self.tensors]:
            tensor = self.tensors[name]
            if name == "weight":
                tensor = functional.pad(tensor.movedim(1, -1), (0, -tensor.shape[1] % 8))
            held[name] = Guarded(tensor, name != "weight" and tensor.dtype == self.dtype)
            held[name].view.copy_(tensor)
        described = (native.Tensor * (len(held) + len(self.outputs)))(*(each.describe() for each in held.values()))
        self.native.describe_outputs(described)
        for name in [port.name for port in self.operator.outputs if port.name in self.outputs]:
            index, dtype = len(held), self.outputs[name]
            output = torch.empty(described[index].shape[: described[index].rank], dtype=dtype, device=device)
            held[name] = Guarded(output, dtype == self.dtype)
            described[index] = held[name].describe()
        return held, described

    def run(self, tactic=None):
        held, described = self.place()
        workspace = torch.full((self.native.workspace_bytes(described) + GUARD,), 255, dtype=torch.uint8, device="cuda")
        self.native.launch(described, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream, tactic)
        assert (workspace[-GUARD:] == 255).all(), "written beyond the workspace"
        for name in self.outputs:
            held[name].check_written()
        return {name: held[name].view for name in self.outputs}

    def as_plugin(self):
        """As `examples.as_plugin`."""
        tensors = [(each.type, each.layout, each.shape[: each.rank]) for each in self.place()[1]]
        return {"type": self.operator.node_type, "attributes": self.attributes, "tensors": tensors}


def random_plugins(draw, count):
    """Of `random_conv` or `random_norm`, always the same ones."""
    return [draw(random.Random(seed), list(ARITHMETICS)[seed % 2]).as_plugin() for seed in range(count)]


def _random_activation(pick):
    return {"activation": pick.choice(ACTIVATIONS), "alpha": 0.125}


def _add_norm(pick, kind, channels, tensors, attributes):
    groups = pick.choice([count for count in (1, 2, 4, channels, channels) if channels % count == 0])
    attributes |= {"norm": kind, "norm_groups": groups, "norm_epsilon": pick.choice([1e-5, 0.5])}
    attributes |= {"norm_floor": pick.choice([0.0, channels**0.5])} | activation_of("norm", _random_activation(pick))
    tensors |= {name: torch.randn(channels) for name in ("norm_scale", "norm_bias") if pick.random() < 0.7}


def random_norm(pick, dtype):
    kind, channels = pick.choice(["group", "channel", "channel"]), pick.choice([3, 8, 44, 96, 136, 384, 1024])
    x = torch.randn(pick.randint(1, 3), channels, *(pick.randint(2, 9) for _ in range(3)))
    tensors, attributes = {"input": x if kind == "channel" and pick.random() < 0.5 else x.to(dtype)}, {}
    _add_norm(pick, kind, channels, tensors, attributes)
    return Layer(tensors, attributes, {"table": torch.float32} if kind == "group" else {"normalised": dtype}, dtype)


def random_conv(pick, dtype, longest=30):
    batch, columns = pick.choice([1, 1, 2, 5]), pick.choice([3, 8, 24, 32, 32, 44, 64, 96, 96, 136])
    kernel = pick.choice([(3, 3, 3)] * 5 + [(1, 1, 1), (1, 3, 3), (2, 3, 5)])
    attributes = {
        "strides": pick.choice([[1, 1, 1]] * 5 + [[2, 2, 2], [1, 2, 2], [2, 1, 1], [1, 1, 3]]),
        "pads": pick.choice([[1] * 6, [2, 1, 1, 0, 1, 1], [pick.randint(1, 3) for _ in range(6)]]),
        "dilations": pick.choice([[1, 1, 1]] * 4 + [[1, 2, 1]]),
    }
    size = [pick.choice([1, 4, pick.randint(2, longest // 2)]), pick.randint(3, longest), pick.randint(3, longest)]
    tensors, channels = {}, 0
    if pick.random() < 0.2:
        channels = pick.choice([1, 3, 12, 44])
        tensors["input"] = torch.randn(batch, channels, *size).to(pick.choice([dtype, torch.float32]))
    for name in () if tensors else ("input", "second")[: pick.randint(1, 2)]:
        count = pick.choice([8, 16, 16, 32, 40, 80])
        tensors[name], channels = torch.randn(batch, count, *size).to(dtype), channels + count
        if pick.random() < 0.7:
            tensors[f"{name}_table"] = torch.randn(batch, 3, count)
            attributes |= activation_of(name, _random_activation(pick))
    if tensors["input"].dtype == dtype and pick.random() < 0.15:
        attributes["edge_pads"] = [pick.randint(0, 2) for _ in range(6)]
    weight = torch.randn(columns, channels, *kernel)
    tensors["weight"] = (weight / weight[0].numel() ** 0.5).to(dtype)
    tensors |= {name: torch.randn(columns) for name in ("scale", "bias") if pick.random() < 0.5}
    shape = Layer(tensors, attributes, {"output": dtype}, dtype).place()[0]["output"].shape
    attributes |= _random_activation(pick) if pick.random() < 0.3 else {}

    kind, outputs = pick.choice(["none", "widened", "group", "group", "channel", "channel"]), {"output": dtype}
    if pick.random() < 0.4:
        tensors["residual"] = torch.randn(shape).to(pick.choice([dtype, torch.float32 if kind == "widened" else dtype]))
    if kind == "widened":
        outputs = {"output": torch.float32}
    elif kind != "none":
        _add_norm(pick, kind, columns, tensors, attributes)
        choices = [outputs | {"normalised": dtype}, {"normalised": dtype}, outputs | {"table": torch.float32}]
        outputs = pick.choice(choices[: 2 + (kind == "group")])
        if kind == "group" and "normalised" in outputs and pick.random() < 0.5:
            tensors["norm_residual"] = torch.randn(shape).to(dtype)
    return Layer(tensors, attributes, outputs, dtype)


DRAWS = {FUSED_CONV: random_conv, FUSED_NORM: random_norm}
