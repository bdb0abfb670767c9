"""Files that a release wrote, in one folder for each version of the formats. Every later release must read them."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1] / "stored"
NEWEST = ROOT / "v1"
MODELS = [path.with_suffix(".onnx") for path in sorted(ROOT.glob("v*/*.npz"))]


def plugins():
    """Each has its `type`, its `attributes`, its `tensors` as (type, layout, shape), and its `blob` in hexadecimal."""
    return [json.loads(line) for path in sorted(ROOT.glob("v*/*.jsonl")) for line in path.read_text().splitlines()]
