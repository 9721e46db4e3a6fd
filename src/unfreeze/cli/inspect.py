"""`unfreeze inspect`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unfreeze._util.errors import UnsupportedOpError
from unfreeze._util.text import counted
from unfreeze.cli.options import Sizes, size_option
from unfreeze.cli.output import json_option, note, print_json, print_table, say, shown_shape, status
from unfreeze.cli.sources import local_path, signature_option

if TYPE_CHECKING:
    from unfreeze.analysis.overview import Overview, TensorInfo

_LONGEST_VALUE = 100


@click.command(short_help="Show what a model holds, and what can be done with it.")
@click.argument("model")
@size_option
@click.option(
    "--weights",
    "with_weights",
    is_flag=True,
    help="List each stored float tensor, and why it counts as a weight or not.",
)
@click.option("--tensors", "with_tensors", is_flag=True, help="List each inner tensor, in running order.")
@click.option("--svg", type=click.Path(dir_okay=False, path_type=Path), help="Draw the graph.")
@click.option("--part", metavar="NAME", help="Draw only what is near this tensor, or matches a pattern such as 'a.*'.")
@signature_option
@json_option
def command(
    model: str,
    sizes: Sizes,
    with_weights: bool,
    with_tensors: bool,
    svg: Path | None,
    part: str | None,
    signature: str | None,
    as_json: bool,
) -> None:
    """Show the inputs, outputs, ops, weights and FLOPs of MODEL, and whatever cannot be run or differentiated.

    It works on a file with unsupported ops too, and lists them all.

    \b
    Example:
      unfreeze inspect model.onnx --size batch=8 --tensors
    """
    if part is not None and svg is None:
        raise click.UsageError("--part says what to draw, and so needs --svg")
    path = local_path(model)
    with status(f"Reading {path.name}"):
        from unfreeze.analysis.overview import inspect, named_tensors

        overview = inspect(path, sizes, signature=signature)
    graph = overview.graph
    if svg is not None:
        _draw(overview, svg, part)
    inner = named_tensors(graph) if graph is not None and with_tensors else []
    metadata = {} if graph is None else dict(graph.metadata)
    if as_json:
        data = {key: value for key, value in vars(overview).items() if key != "graph"}
        data |= {"runnable": graph is not None, "weight_values": _weight_values(overview), "metadata": metadata}
        print_json(data | ({"tensors": [vars(info) | {"op": op} for info, op in inner]} if with_tensors else {}))
        return
    say(f"{model}: {'; '.join([overview.format, *(f'{key} {value}' for key, value in overview.details.items())])}")
    _section("Inputs", list(map(_row, overview.inputs)))
    _section("Outputs", list(map(_row, overview.outputs)))
    _section("Metadata", [(key, _shortened(value)) for key, value in metadata.items()])
    _print_contents(overview)
    if with_weights:
        _print_weights(overview)
    _section("Tensors", [(*_row(info), op) for info, op in inner])
    _print_limits(overview)


def _draw(overview: Overview, path: Path, part: str | None) -> None:
    from unfreeze import pictures

    if (graph := overview.graph) is None:
        raise UnsupportedOpError(f"only a model that loads can be drawn; {overview.refusal}", overview.unsupported_ops)
    with status("Drawing"):
        is_pattern = part is not None and part not in graph
        (pictures.graph(graph, str(part)) if is_pattern else pictures.graph(graph, around=part)).save(path)
    note(f"Wrote {path}")


def _row(info: TensorInfo) -> tuple[str, str, str]:
    return info.name, info.dtype or "", shown_shape(info.shape) if info.dtype else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... ({len(text):,} characters)"


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _section(title: str, rows: Sequence[Sequence[object]]) -> None:
    if rows:
        say("", title)
        print_table(rows, indent=2)


def _print_weights(overview: Overview) -> None:
    reasons, taken = overview.weight_reasons, {info.name for info in overview.weights}
    _section("Each weight", [(*_row(info), reasons.get(info.name, "")) for info in overview.weights])
    if (graph := overview.graph) is not None:
        left = [graph[name] for name in reasons if name not in taken]
        rows = [(item.name, item.dtype.name, shown_shape(item.shape), reasons[item.name]) for item in left]
        _section("Not weights (an exact name unfreezes one all the same)", rows)


def _weight_values(overview: Overview) -> int:
    return sum(info.size for info in overview.weights)


def _print_contents(overview: Overview) -> None:
    say("", f"Ops ({counted(sum(overview.ops.values()), 'node')})")
    listed = ", ".join(f"{name}\N{NO-BREAK SPACE}{count}" for name, count in overview.ops.items())
    for line in textwrap.wrap(listed, 98, break_on_hyphens=False, replace_whitespace=False, expand_tabs=False):
        say("  " + line.replace("\N{NO-BREAK SPACE}", " "))
    rows = [("weights", f"{counted(_weight_values(overview), 'value')} in {counted(len(overview.weights), 'tensor')}")]
    rows += [("all stored", ", ".join(f"{n:,} {dtype}" for dtype, n in overview.stored_values.items()) or "nothing")]
    if overview.flops is not None:
        shapes = [f"{name} {shown_shape(shape)}" for name, shape in overview.flops_shapes.items()]
        rows.append(
            ("FLOPs", f"{overview.flops:,} in products and convolutions{' for ' * bool(shapes)}{_some(shapes)}")
        )
    if overview.flops_formula and len(overview.flops_formula) <= _LONGEST_VALUE + 20:
        rows.append(("", f"= {overview.flops_formula}"))
    if overview.flops_caveat:
        rows.append(
            ("FLOPs", f"not counted: {overview.flops_caveat}")
            if overview.flops is None
            else ("", overview.flops_caveat)
        )
    _section("Size", rows)


def _print_limits(overview: Overview) -> None:
    if overview.refusal is not None:
        say("", "Cannot be run or differentiated", *(f"  {line}" for line in overview.refusal.split("\n")))
        return
    rows = [(f"{op} gives none back", _some(nodes)) for op, nodes in overview.gradient_stops.items()]
    if others := [info.name for info in overview.outputs if "float" not in str(info.dtype).partition(" of ")[0]]:
        rows.append(("outputs that are no float tensors", _some(others)))
    if overview.without_gradient:
        rows.append(("no output gives one to", _some(overview.without_gradient)))
    say("", "Every op is supported." if rows else "Every op is supported, and nothing stops a gradient.")
    _section("Where there is no gradient", rows)
