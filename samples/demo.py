"""What every sample does: export, check on the CPU, build, and with a GPU run and time."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

import trtconv_torch
from samples import engines

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
Outputs = Mapping[str, Any]


def relative_error(got: Any, want: Any) -> float:
    got, want = (
        array.detach().double().cpu().numpy() if torch.is_tensor(array) else np.asarray(array, np.float64)
        for array in (got, want)
    )
    if got.shape != want.shape:
        raise ValueError(f"got shape {got.shape} instead of {want.shape}")
    return float(np.linalg.norm((got - want).ravel()) / max(float(np.linalg.norm(want.ravel())), 1e-30))


def worst_error(got: Outputs, want: Outputs) -> float:
    return float(np.max([relative_error(got[name], array) for name, array in want.items()]))


@dataclass
class Sample:
    name: str
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    profiles: engines.Profiles = field(default_factory=dict)
    # What the outputs should be, given the inputs and the outputs found. The default is the model's own.
    expect: Callable[[Outputs, Outputs], Outputs] | None = None
    build_options: tuple[str, ...] = ()
    accuracy: Callable[[Outputs], float] | None = None  # Of a trained model's outputs on `inputs`.

    def export(self, folder: Path, check: bool = True) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        dynamic = {
            name: [axis for axis, low in enumerate(shapes[0]) if low != shapes[2][axis]]
            for name, shapes in self.profiles.items()
        }
        path, example = folder / f"{self.name}.onnx", tuple(self.inputs.values())
        trtconv_torch.export(self.model, example, path, dynamic or None, list(self.inputs), check=check, example=check)
        return path

    def build(self, model: Path, precision: str) -> Path:
        return engines.build(model, precision, self.profiles, *self.build_options)

    @torch.no_grad()
    def error(self, got: Outputs, inputs: Outputs | None = None) -> float:
        inputs = inputs or self.inputs
        want = self.expect(inputs, got) if self.expect else self.model(*inputs.values())
        return worst_error(got, want if isinstance(want, Mapping) else {"output": want})


def has_gpu() -> bool:
    try:
        return not driver.cuInit(0)[0]
    except Exception:  # There is no driver. The type depends on the version of cuda-bindings.
        return False


def show(sample: Sample, twin: Sample | None = None) -> None:
    """Exits with status 1 if a result is beyond its tolerance."""
    folder = Path("build/samples")
    model = sample.export(folder)
    error = sample.error(engines.run(model, sample.inputs))
    print(f"Exported {model}. On the CPU it differs from PyTorch by {error:.1e}.", flush=True)
    passed = error <= TOLERANCES["fp32"]
    for precision, tolerance in TOLERANCES.items():
        engine = sample.build(model, precision)
        if not has_gpu():
            size = engine.stat().st_size >> 10
            print(f"Built {engine} ({size} KiB), but could not run it: there is no GPU.", flush=True)
            continue
        found, time = engines.run(engine, sample.inputs), engines.milliseconds(engine, sample.inputs)
        error, accuracy = sample.error(found), f", accuracy {sample.accuracy(found):.1%}" if sample.accuracy else ""
        print(f"{engine}: error {error:.1e} against PyTorch, latency {time:.3f} ms{accuracy}", flush=True)
        passed &= error <= tolerance
    if twin is not None and has_gpu():
        engine = twin.build(twin.export(folder), "fp16")
        print(f"{engine}: latency {engines.milliseconds(engine, twin.inputs):.3f} ms")
    if not passed:
        sys.exit(f"An error is beyond its tolerance: {TOLERANCES}.")
