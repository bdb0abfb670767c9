"""Writes the tables and the charts of the docs, from the benchmark's JSON.

python -m benchmarks.report [FILE]. A suite that the file does not hold keeps its table.
"""

import json
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import pyplot

Row = dict[str, Any]
DOCS = Path(__file__).parents[1] / "docs"


def _fastest_peer(row: Row) -> float:
    return float(min(filter(None, (row["cudnn"], row["pytorch"], row["tensorrt_recorded"]))))


def _ratio(above: str, below: str, otherwise: str = "") -> Callable[[Row], float | None]:
    """A row that lacks `above` takes `otherwise`."""
    return lambda row: row.get(above, row.get(otherwise, 0)) / row[below] or None


def _accuracies(row: Row) -> str:
    return ", ".join(f"{row[key]:.1%}" for key in ("fp32_accuracy", "accuracy", "simulated_accuracy") if key in row)


def _share(kind: str) -> Callable[[Row], str]:
    return lambda row: f"{row[f'{kind}_share']:.0%}"


def _pair(key: str) -> Callable[[Row], str]:
    return lambda row: ", ".join(_cell(row[f"{who}_{key}"], False) for who in ("ours", "torchvision"))


def _unless_in_engines(key: str) -> Callable[[Row], str]:
    """A figure stands in one table, and MedNeXt's are in that of the whole engines."""
    return lambda row: "" if row["name"] == "mednext-plugin" else _cell(row[key], False)


# For each suite, its columns: a heading, and a key of its rows or a ratio.
TABLES: dict[str, dict[str, str | Callable[[Row], float | str | None]]] = {
    "deform_conv": {
        "trtconv": "ours",
        "Dense cuDNN": "dense",
        "torchvision": "torchvision",
        "trtconv's time ÷ dense": _ratio("ours", "dense"),
        "Speed-up over torchvision": _ratio("torchvision", "ours"),
        "trtconv TF32": "ours_tf32",
        "torchvision FP32": "torchvision_fp32",
        "Speed-up in TF32": _ratio("torchvision_fp32", "ours_tf32"),
        "Portable": "portable",
        "Portable ÷ dense": _ratio("portable", "dense"),
    },
    "deform_irregular": {
        "trtconv": "ours",
        "torchvision": "torchvision",
        "Speed-up": _ratio("torchvision", "ours"),
        "Portable": "portable",
        "Portable's speed-up": _ratio("torchvision", "portable"),
    },
    "deform_sample": {
        "trtconv": "ours",
        "DCNv4 (recorded)": "dcnv4_recorded",
        "Speed-up": _ratio("dcnv4_recorded", "ours"),
        "trtconv, packed": "packed",
        "Speed-up, packed": _ratio("dcnv4_recorded", "packed"),
    },
    "deform_attention": {
        "trtconv": "ours",
        "`grid_sample`": "grid_sample",
        "NVIDIA (recorded)": "nvidia_recorded",
        "FlashDeformAttn (recorded)": "flash_recorded",
        "Speed-up over FlashDeformAttn": _ratio("flash_recorded", "ours"),
    },
    "wide_heads": {"trtconv": "ours", "Floor": "floor", "Over the floor": _ratio("ours", "floor")},
    "masked_conv": {
        "trtconv": "ours",
        "Dense cuDNN": "dense",
        "Gather": "gather",
        "Speed-up over dense": _ratio("dense", "ours"),
        "Portable": "portable",
        "Portable's speed-up": _ratio("dense", "portable"),
    },
    "offset_conv": {
        "One plugin": "ours",
        "Two plugins": "in_series",
        "Speed-up": _ratio("in_series", "ours"),
        "cuDNN's convolution and our layer": "with_cudnn",
        "One plugin, portable": "portable",
    },
    "pyramids": {
        "One launch": "ours",
        "One for each layer": "in_series",
        "Speed-up": _ratio("in_series", "ours"),
        "One launch, portable": "portable",
    },
    "conv3d": {
        "Kind": "kind",
        "trtconv": "ours",
        "cuDNN": "cudnn",
        "PyTorch": "pytorch",
        "TensorRT 8.5 (recorded)": "tensorrt_recorded",
        "Speed-up over the fastest other": lambda row: _fastest_peer(row) / row["ours"],
        "Portable": "portable",
    },
    "points": {
        "trtconv": "ours",
        "trtconv with sorted maps": "ours_sorted",
        "Memory (MiB)": "mib",
        "PyTorch": "pytorch",
        "Speed-up": _ratio("pytorch", "ours"),
        "Portable": "portable",
    },
    "bev_pool": {
        "Fixed calibration": "ours",
        "Calibration as an input": "with_sort",
        "Product and `index_add_`": "index_add",
        "Speed-up, fixed": _ratio("index_add", "ours"),
        "Speed-up, as an input": _ratio("index_add", "with_sort"),
    },
    "camera_attention": {"trtconv": "ours", "Every camera": "every_camera", "Speed-up": _ratio("every_camera", "ours")},
    "sparse": {
        "trtconv": "ours",
        "Of which sites and maps": "of_which_maps",
        "Memory (MiB)": "mib",
        "spconv-triton (recorded)": "spconv_triton_recorded",
        "Portable": "portable",
    },
    "sparse_layers": {
        "trtconv": "ours",
        "Sorting, once for a map": "sorting",
        "`ocnn`": "ocnn",
        "Speed-up": _ratio("ocnn", "ours"),
        "Portable": "portable",
    },
    "sparse_eager": {"trtconv": "ours"},
    "knn": {"trtconv": "ours"},
    "nms": {
        "The plugin": "ours",
        "`ops.nms`": "function",
        "torchvision": "torchvision",
        "Speed-up of `ops.nms`": _ratio("torchvision", "function"),
    },
    "deformable_steps": {
        "Host time of a call": _pair("host"),
        "Forward": _pair("forward"),
        "Step": _pair("step"),
        "Step's peak (MiB)": _pair("memory"),
        "Step's speed-up": _ratio("torchvision_step", "ours_step"),
    },
    "other_steps": {
        "Step's kernels": "step_on_gpu",
        "Step": "step",
        "`grid_sample`'s step": "grid_sample",
        "Speed-up": _ratio("grid_sample", "step"),
    },
    "int8": {
        "Speed-up over FP16": _ratio("ours", "int8"),
        "INT8 error": "int8_error",
        "Simulated INT8 error": "simulated_error",
    },
    "models": {
        "trtconv": "ours",
        "TensorRT alone": "twin",
        "PyTorch": "pytorch",
        "Speed-up": _ratio("twin", "ours", otherwise="pytorch"),
        "Memory (MiB)": "mib",
        "Error": "error",
        "Our kernels": _share("plugin"),
        "Reformats": _share("reformat"),
        "Other layers": _share("other"),
    },
    "engines": {
        "trtconv": "ours",
        "Dense twin": "twin",
        "PyTorch": "pytorch",
        "Speed-up": _ratio("twin", "ours", otherwise="pytorch"),
        "Error": "error",
    },
    "native_3d": {
        "trtconv": _unless_in_engines("ours"),
        "TensorRT's layers": "twin",
        "Speed-up": _ratio("twin", "ours"),
        "Error": _unless_in_engines("error"),
    },
    "precisions": {
        "FP32 error": "fp32_error",
        "Simulated FP16 error": "simulated_error",
        "Accuracy in FP32, FP16 and simulation": _accuracies,
    },
}


def _cell(value: Any, is_ratio: bool) -> str:
    if not isinstance(value, int | float):
        return str(value or "")
    if is_ratio:
        return f"{value:.2f}\N{MULTIPLICATION SIGN}"
    return f"{value:.1e}" if value < 1 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _spread(rows: list[Row]) -> str:
    """Of a sweep's speed-ups."""
    lines = [
        ["Kernels", "Geometric mean", "Least", "Tenth percentile", "Median", "Most", "Layers below 1"],
        ["---"] * 7,
    ]
    for name, key in (("Hopper", "ours"), ("Portable", "portable")):
        if gains := sorted(row["gain"] * row["ours"] / row[key] for row in rows if key in row):
            figures = (
                statistics.geometric_mean(gains),
                gains[0],
                gains[len(gains) // 10],
                statistics.median(gains),
                gains[-1],
            )
            lines.append(
                [name, *(_cell(gain, True) for gain in figures), f"{sum(gain < 1 for gain in gains)} of {len(gains)}"]
            )
    return _markdown(lines)


def _markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(suite: str, rows: list[Row]) -> str:
    if suite.endswith("_sweep"):
        return _spread(rows)
    if suite == "timed_choice":
        lines = [[f"Time over the best kernel's, on {len(rows)} layers", "Mean", "Worst"], ["---"] * 3]
        for label, key in (("The cost model's choice", "cost_model"), ("A build's choice", "ours")):
            ratios = [row[key] / row["best"] for row in rows]
            lines.append([label, _cell(statistics.geometric_mean(ratios), True), _cell(max(ratios), True)])
        return _markdown(lines)
    columns = TABLES[suite]
    lines = [["Workload", *columns], ["---"] * (len(columns) + 1)]
    for row in rows:
        lines.append(
            [
                row["name"],
                *(
                    _cell(source(row), True) if callable(source) else _cell(row.get(source), False)
                    for source in columns.values()
                ),
            ]
        )
    if suite.startswith("deform"):
        values = [[source(row) for row in rows] if callable(source) else [None] for source in columns.values()]
        ratios = [[value for value in column if isinstance(value, float)] for column in values]
        lines.append(["geometric mean", *(_cell(ratio and statistics.geometric_mean(ratio), True) for ratio in ratios)])
    return _markdown(lines)


def _save(axes: Any, title: str, name: str) -> None:
    axes.set_title(title)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(DOCS / name, dpi=100, bbox_inches="tight")


def draw_deformable(rows: list[Row], gpu: str) -> None:
    axes = pyplot.subplots(figsize=(7.5, 4))[1]
    for shift, key, label, colour in (
        (-0.2, "ours", "trtconv", "#1a7f37"),
        (0.2, "torchvision", "torchvision", "#8c959f"),
    ):
        bars = axes.barh(
            [index + shift for index in range(len(rows))],
            [row[key] / row["dense"] for row in rows],
            0.4,
            label=label,
            color=colour,
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("time over that of a plain cuDNN convolution (less is better)")
    _save(axes, f"Deformable convolution in FP16, {gpu}", "deformable.png")


def draw_shares(rows: list[Row], gpu: str) -> None:
    axes = pyplot.subplots(figsize=(6.5, 3.5))[1]
    for key, label, colour in (
        ("ours", "trtconv", "#1a7f37"),
        ("dense", "dense cuDNN", "#24292f"),
        ("gather", "gather, GEMM, scatter", "#8c959f"),
    ):
        axes.plot(
            [100 * row["share"] for row in rows], [row[key] for row in rows], marker="o", label=label, color=colour
        )
    axes.set(xlabel="active pixels (%)", ylabel="microseconds", ylim=(0, None))
    _save(axes, f"Masked 3x3, 512 channels, 100x168, FP16, {gpu}", "masked.png")


def main(path: str = "build/benchmarks.json") -> None:
    results = json.loads(Path(path).read_text())
    for suite, rows in results["suites"].items():
        for page in DOCS.glob("*.md"):
            if f"<!-- {suite} -->" in (text := page.read_text()):
                pattern = f"(<!-- {suite} -->\n).*?(<!-- end -->)"
                page.write_text(re.sub(pattern, rf"\1\n{table(suite, rows)}\n\n\2", text, flags=re.DOTALL))
        if draw := {"deform_conv": draw_deformable, "masked_by_share": draw_shares}.get(suite):
            draw(rows, results["gpu"])


if __name__ == "__main__":
    main(*sys.argv[1:])
