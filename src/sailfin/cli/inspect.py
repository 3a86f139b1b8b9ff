"""`sailfin inspect`."""

import json
import re
from collections import defaultdict
from typing import Annotated, Any

import typer

from .options import Model, SourceArch
from .terminal import in_units, printable, progress_bar, show


def inspect(
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    every_layer: Annotated[bool, typer.Option("--all", help="Give each layer a row, also where they repeat.")] = False,
    source_arch: SourceArch = None,
) -> None:
    """Show a model's formats, sizes and exact targets."""
    from ..checkpoint.reader import Checkpoint
    from ..checkpoint.survey import survey

    checkpoint = Checkpoint(model, eetq_arch=source_arch)
    with progress_bar("reading") as progress:
        summary = survey(checkpoint, progress)
    if as_json:
        print(json.dumps(summary, indent=2))
        return

    facts = {"folder": summary["path"], "model type": summary["model_type"] or "unknown", "format": summary["format"]}
    facts["size"] = in_units(summary["total_bytes"])
    if summary["layers"]:
        facts["layers"] = ", ".join(f"{count} of {kind}" for kind, count in summary["types"].items())
        facts["quantized"] = (
            f"{summary['quantized_weights']:,} weights, {summary['bits_per_weight']:.2f} bits per weight"
        )
    facts["dense"] = f"{summary['dense_weights']:,} weights"
    facts["exact targets"] = ", ".join(summary["exact_targets"])
    _show_table([(f"{name}:", str(fact)) for name, fact in facts.items()])
    if summary["layers"]:
        show("")
        _show_table([_HEADINGS, *_layer_rows(summary["layers"], every_layer)])


_HEADINGS = ("layer", "count", "shape", "type", "group", "scales", "zeros", "act-order", "bits")


def _layer_rows(layers: list[dict[str, Any]], every_layer: bool) -> list[tuple[str, ...]]:
    """Layers that differ only in the numbers in their names share a row."""
    alike = defaultdict(list)
    for layer in layers:
        group = "all" if layer["group_size"] == -1 else str(layer["group_size"])
        cells = (
            "x".join(map(str, layer["shape"])),
            layer["type"],
            group if layer["block_rows"] == 1 else f"{layer['block_rows']}x{group}",
            layer["scales"],
            layer["zero_points"] or "-",
            "yes" if layer["act_order"] else "-",
            f"{layer['bits_per_weight']:.2f}",
        )
        pattern = layer["name"] if every_layer else re.sub(r"(?<=\.)\d+(?=\.)", "*", layer["name"])
        alike[pattern, cells].append(layer["name"])
    return [(names[0] if len(names) == 1 else key, str(len(names)), *cells) for (key, cells), names in alike.items()]


def _show_table(rows: list[tuple[str, ...]]) -> None:
    """Nothing is cut to the terminal's width, so that the output can be searched."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
