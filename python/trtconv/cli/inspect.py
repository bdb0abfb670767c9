"""`trtconv inspect`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from trtconv.cli import options
from trtconv.cli.tables import print_table
from trtconv.files import check_writable, write_json

_MOST_LISTED = 20


def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or an engine.")],
    layers: Annotated[bool, typer.Option("--layers", help="List every layer, not only the plugins.")] = False,
    json: options.Json = None,
    plugin_libs: options.PluginLibs = None,
) -> None:
    """Show inputs, outputs and profiles, which layers are plugins, what stays in FP32, and what will not build."""
    from trtconv import inspection
    from trtconv.cli import summary

    check_writable(json)
    report = inspection.inspect(model, plugin_libs or ())
    for kind in ("inputs", "outputs"):
        rows = [
            (port["name"], port["dtype"], port["shape"], " / ".join(port["profile"] or ())) for port in report[kind]
        ]
        print_table((kind, "type", "shape", "smallest / usual / largest" if any(row[3] for row in rows) else ""), rows)
    for line in summary.output_notes([port["name"] for port in report["outputs"]]):
        print(line)
    shown = [layer for layer in report["layers"] if layers or layer["plugin"]]
    print_table(
        ("layers" if layers else "plugins", "type", "fused"),
        [(layer["name"], layer["type"], ", ".join(layer["fused"])) for layer in shown],
    )
    count, plugins = len(report["layers"]), sum(layer["plugin"] for layer in report["layers"])
    print(f"{count} layer{'s' * (count != 1)}, of which {plugins} {'is a plugin' if plugins == 1 else 'are plugins'}.")
    _print_fp32(report["in_fp32"], layers)
    for entry in report["not_fused"]:
        print(f"Not fused: {entry['layer']}, {entry['fold']}: {entry['reason']}")
    if report["limits"]:
        print("Shape limits:", *report["limits"], sep="\n  ")
    for line in report["notes"]:
        print(line)
    for problem in report["problems"]:
        print(f"Will not build: {problem}")
    if json:
        write_json(json, report)


def _print_fp32(entries: list[dict[str, str]], every_layer: bool) -> None:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry["reason"]].append(entry["layer"])
    rows = [(entry["layer"], entry["reason"]) for entry in entries]
    if not every_layer and len(rows) > _MOST_LISTED:
        rows = [(names[0] + f" and {len(names) - 1} more" * (len(names) > 1), why) for why, names in groups.items()]
    print_table(("stays in FP32 in an FP16 engine", "why"), rows)
